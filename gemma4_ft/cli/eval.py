__lazy_modules__ = ["gemma4_ft.evaluate.evaluation"]

import json
from pathlib import Path
from typing import Any

import click

from gemma4_ft.cli.options import read_options
from gemma4_ft.errors import UsageError
from gemma4_ft.evaluate.evaluation import evaluate_run
from gemma4_ft.report.evaluation import evaluation_lines, write_evaluation
from gemma4_ft.report.page import check_replaceable
from gemma4_ft.report.text import printable

_COUNT = click.IntRange(1)


@click.command("eval")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("data", nargs=-1)
@click.option("--server", metavar="URL", help="Score an OpenAI-compatible server instead of the local models.")
@click.option("--served-model", "served_models", multiple=True, metavar="NAME", help="Its model. Repeat to compare.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Write a page with the worst steps.")
@click.option("--overwrite", is_flag=True, help="Replace that page if it exists.")
@click.option("--base/--no-base", default=True, help="Score the model without the adapter too (the default).")
@click.option("--limit", type=_COUNT, help="Use only this many conversations.")
@click.option("--max-new-tokens", type=_COUNT, help="For each step. Default: twice the data's, and at least 512.")
@click.option("--batch-size", type=_COUNT, help="Steps at a time. Default: 64, or 4 requests to a server.")
@click.option("--quantize/--no-quantize", default=None, help="Use 4-bit base weights. Default: as in training.")
@click.option("--model", "-m", help="Where the run's base model is now, if it has moved.")
@click.option("--thinking", type=click.Choice(["auto", "on", "off"]), help="Default: as in training.")
@click.option("--tools", help="Declarations for records that have none. Default: as in training.")
@click.option("--skip-invalid", is_flag=True, help="Leave out records that have errors.")
@click.option("--include-trained", is_flag=True, help="Score steps that the model was trained on too.")
@read_options
def command(
    run: Path, data: tuple[str, ...], as_json: bool, html: Path | None, overwrite: bool, **settings: Any
) -> None:
    """Compare the base and the tuned model, step by step. DATA defaults to the rows that RUN held out."""

    if html:
        check_replaceable(html)
        if html.exists() and not overwrite:
            raise UsageError(f"{html} already exists. Pass --overwrite to replace it, or choose another file.")
    changes = {name: value for name in ("thinking", "tools") if (value := settings.pop(name))}
    sources = data[0] if len(data) == 1 else list(data) or None
    result = evaluate_run(run, sources, format=changes, progress=True, **settings).to_json()
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(evaluation_lines(result)))
    for warning in result["warnings"]:
        click.echo(f"warning: {printable(warning)}", err=True)
    if html:
        write_evaluation(html, result, run.resolve().name)
        click.echo(printable(f"The worst steps are in {html}."), err=True)
