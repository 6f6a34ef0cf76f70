"""Build the language corpus from NLTK's Reuters, ABC, Brown, RTE and IEER corpora.

    micromamba create -p nltk -c conda-forge --no-deps nltk_data
    python -m benchmarks language_corpus nltk/lib/nltk_data/corpora corpus

natural.jsonl   the documents, shuffled
held-out.jsonl  a twentieth of the documents, excluded from the other files
dated.jsonl     enriched: only sentences that name a weekday, a month or a year
"""

import html
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from manifold_sae.language.concepts import CONCEPTS

MAX_MENTIONS = {"weekdays": 400, "months": 250, "years": 20}


def read_documents(root: Path) -> Iterator[str]:
    def read_files(pattern: str) -> Iterator[str]:
        return (path.read_text("latin-1") for path in sorted(root.glob(pattern)))

    for story in read_files("reuters/t*/*"):
        yield story.partition("\n")[2]  # without its headline, which is in capitals
    for stories in read_files("abc/[rs]*.txt"):
        yield from (story.partition("\n")[2] for story in stories.split("\n\n"))
    for sample in read_files("brown/c[a-r][0-9][0-9]"):
        for paragraph in sample.split("\n\n\n"):
            words = " ".join(word.rpartition("/")[0] for word in paragraph.split())
            words = re.sub(r"([;?!]) \1", r"\1", words)
            yield re.sub(r" ([.,;:?!)]|'')|(\(|``) ", r"\1\2", words).replace("``", "''")
    for pairs in read_files("rte/*.xml"):
        yield from re.findall(r"<t>(.*?)</t>", pairs, re.S)
    for stories in read_files("ieer/[AN]*"):
        for story in re.findall(r"<TEXT>(.*?)</TEXT>", stories, re.S):
            yield re.sub(r"<[^>]*>", "", story)


def load_shuffled_documents(root: Path) -> list[str]:
    cleaned = (" ".join(html.unescape(text).split()) for text in read_documents(root))
    texts = list(dict.fromkeys(text.replace("''", '"') for text in cleaned if len(text) > 80))
    random.Random(0).shuffle(texts)
    return texts


def select_dated_sentences(texts: list[str]) -> Iterator[str]:
    """Yield each sentence with a date word whose count is below its `MAX_MENTIONS`."""
    max_counts = {
        word: MAX_MENTIONS[name] for name in MAX_MENTIONS for word in CONCEPTS[name].words
    }
    counts = Counter()
    for text in texts:
        for sentence in re.split(r"(?<=[a-z0-9]{2}[.?!]) (?=[A-Z])", text):
            words = [word for word in re.findall(r"(?<= )\w+", sentence) if word in max_counts]
            if len(sentence) < 300 and any(counts[word] < max_counts[word] for word in words):
                counts.update(words)
                yield sentence


def run_benchmark(parser, arguments) -> None:
    parser.add_argument("corpora_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args(arguments)
    root, output_directory = options.corpora_directory, options.output_directory
    texts = load_shuffled_documents(root)
    held_out, natural = texts[: len(texts) // 20], texts[len(texts) // 20 :]
    enriched = list(dict.fromkeys(select_dated_sentences(natural)))
    random.Random(0).shuffle(enriched)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, part in {"natural": natural, "held-out": held_out, "dated": enriched}.items():
        lines = (json.dumps({"text": text}) + "\n" for text in part)
        (output_directory / f"{name}.jsonl").write_text("".join(lines))
        print(f"{name}: {len(part):,} texts, {sum(len(text.split()) for text in part):,} words")
