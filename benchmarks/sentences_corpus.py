"""Build the input tables of docs/sentences.md from NLTK's copy of the Brown Corpus.

    python -m benchmarks sentences_corpus NLTK_DATA/corpora/brown OUT

OUT/train.csv has the sentences of eleven documents in twelve. OUT/held_out.csv has 1,500 from the
other documents, 500 in each length bin, with their round trips through German. It needs nltk.
"""

import re
from pathlib import Path

import pandas as pd
import torch
from nltk.tokenize.treebank import TreebankWordDetokenizer
from nltk.translate.chrf_score import sentence_chrf
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

LENGTH_BINS = {"short": (3, 10), "medium": (11, 24), "long": (25, 60)}
SENTENCES_PER_BIN = 500
SEED = 100
BATCH_SIZE = 100
TO_GERMAN = ("google-t5/t5-small", "translate English to German: ")
TO_ENGLISH = ("google/flan-t5-base", "Translate German to English: ")


def read_brown_corpus(directory):
    detokenize, rows = TreebankWordDetokenizer().detokenize, []
    for number, file in enumerate(sorted(directory.glob("c[a-r][0-9][0-9]"))):
        for line in filter(str.strip, file.read_text(encoding="ascii").splitlines()):
            text = detokenize([token.rpartition("/")[0] for token in line.split()])
            text = re.sub(r" ?([;?!.])(?: ?\1)+", r"\1", text)  # the corpus doubles these marks
            rows.append({"text": text, "document": file.name, "held_out": number % 12 == 5})
    return pd.DataFrame(rows).drop_duplicates("text")


@torch.no_grad()
def translate_texts(texts, name, prompt):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.bfloat16)
    by_length, results = texts.sort_values(key=lambda column: column.str.len(), kind="stable"), []
    for start in range(0, len(texts), BATCH_SIZE):
        prompts = (prompt + by_length.iloc[start : start + BATCH_SIZE]).tolist()
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        max_token_count = int(1.3 * batch["input_ids"].shape[1]) + 4
        tokens = model.generate(**batch, max_new_tokens=max_token_count, do_sample=False)
        results += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return pd.Series(results, by_length.index)[texts.index]


def is_fabrication(text, round_trip):
    """Return whether at least a third of the words of four or more letters are new (heuristic)."""
    old, new = ({word[:5] for word in re.findall(r"\w{4,}", t.lower())} for t in (text, round_trip))
    return bool(new) and len(new - old) >= len(new) / 3


def run_benchmark(parser, arguments):
    parser.add_argument("brown_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args(arguments)
    sentences, output_directory = (
        read_brown_corpus(options.brown_directory),
        options.output_directory,
    )
    is_held_out = sentences.pop("held_out")
    output_directory.mkdir(parents=True, exist_ok=True)
    sentences[~is_held_out].to_csv(output_directory / "train.csv", index=False)
    words = sentences["text"].str.split().str.len()
    table = pd.concat(
        sentences[is_held_out & words.between(*span)]
        .sample(SENTENCES_PER_BIN, random_state=SEED)
        .assign(bin=name)
        for name, span in LENGTH_BINS.items()
    )
    table["round_trip"] = translate_texts(translate_texts(table["text"], *TO_GERMAN), *TO_ENGLISH)
    pairs = list(zip(table["text"], table["round_trip"], strict=True))
    table["exact"] = [text == round_trip for text, round_trip in pairs]
    table["chrf"] = [sentence_chrf(text, round_trip, beta=2) for text, round_trip in pairs]
    table["fabrication"] = [is_fabrication(*pair) for pair in pairs]
    table.to_csv(output_directory / "held_out.csv", index=False)
    print(f"{(~is_held_out).sum():,} to train on, {len(table):,} held out")
