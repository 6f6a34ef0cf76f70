"""The `msae page` command."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_json
from manifold_sae.core.errors import UserError, format_names

_SUBJECT = re.compile(r"(?:(latent|group|family)[- ]?)?([0-9]{1,18})", re.IGNORECASE)


def page(
    sae: options.SAEName,
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A file or directory of activations or embeddings.")
    ],
    names: Annotated[
        list[str],
        Argument(metavar="NAME...", help="A latent's index, group-LABEL or family-GATE."),
    ],
    groups: Annotated[
        Path | None,
        Option(metavar="DIR", help="Take groups and families from what `msae discover` saved."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The pages' directory. By default, under runs/.")
    ] = None,
    samples: Annotated[int | None, Option(help="Index about this many rows, not all.")] = None,
    model: Annotated[
        str | None, Option(help="The model for logit effects, if the recorded one is not local.")
    ] = None,
    cache: Annotated[
        Path | None,
        Option(metavar="DIR", help="For the index. By default $MSAE_CACHE, or the user's cache."),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Write the HTML page of a latent or a group.

    The first call encodes the rows into an index, which later calls reuse.
    """
    from manifold_sae.core.resources import resolve_device
    from manifold_sae.discovery import load_discovery
    from manifold_sae.interop import load_sae
    from manifold_sae.latents import index_latents
    from manifold_sae.latents.subject import PageSubject

    options.import_modules(modules)
    loaded = load_sae(sae).to(resolve_device(device))
    discovery = load_discovery(groups, loaded) if groups else None
    requests = [_parse_name(name, discovery) for name in names]
    decoder, labels = loaded.W_dec.detach().cpu().numpy(), loaded.grouping().numpy()
    for request in requests:  # reject an invalid name before the slow encoding
        PageSubject.from_request(decoder, labels, **request)
    index = index_latents(loaded, source, samples, cache_directory=cache, model=model)
    directory = out or options.build_output_path(
        "pages", sae, source, index=index.directory.name, groups=groups and groups.resolve()
    )
    pages = [index.build_page(**request) for request in requests]
    if as_json:
        print_json({"index": str(index.directory), "pages": [each.to_dict() for each in pages]})
    typer.echo(f"Index: {index.directory}", err=as_json)
    for each in pages:
        typer.echo(f"Page: {each.save(directory / each.file_name)}", err=as_json)


def _parse_name(name: str, discovery: Any) -> dict[str, Any]:
    """Convert `name` to the arguments of `build_page`."""
    if not (match := _SUBJECT.fullmatch(name.strip())):
        raise UserError(f"NAME must be a latent's index, group-LABEL or family-GATE, got '{name}'")
    kind, label = (match[1] or "latent").lower(), int(match[2])
    if kind == "latent":
        return {"subject": label}
    if discovery is None:
        if kind == "family":
            raise UserError(f"{name} requires the discovery that found it: give --groups DIR")
        return {"group": label}
    features = discovery.features if kind == "group" else discovery.families
    if label not in features:
        labels = format_names([str(key) for key in sorted(features)]) or "none"
        raise UserError(f"the discovery has no {kind} {label}; its {kind} labels are: {labels}")
    return {"subject": features[label]}
