from pathlib import Path
from typing import Any

import click

from gemma4_ft.cli.options import format_options, model_option, read_options, workers_option
from gemma4_ft.encode.keys import DEFAULT_SEED
from gemma4_ft.pipeline.convert import convert_data
from gemma4_ft.pipeline.kinds import KINDS
from gemma4_ft.report.findings import print_summary


@click.command("convert")
@click.argument("data", nargs=-1, required=True)
@model_option
@click.option("--output", "-o", required=True, type=Path, help="A folder for tokens and tree, else a JSONL file.")
@click.option("--to", type=click.Choice(KINDS), default="tokens", show_default=True, help="The kind of output.")
@click.option("--skip-invalid", is_flag=True, help="Write the good records, and the others to OUTPUT.rejected.jsonl.")
@click.option("--overwrite", is_flag=True, help="Replace earlier output.")
@click.option("--dedupe", is_flag=True, help="Leave out exact repeats of a conversation.")
@click.option("--sample", type=int, metavar="N", help="Write only N records, drawn at random, in input order.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column to the output.")
@click.option("--split", type=float, metavar="SHARE", help="Hold this share out, as train would, in OUTPUT.eval.")
@click.option("--group-by", metavar="COLUMN", help="Rows with one value of this column stay on one side of a split.")
@click.option("--seed", type=click.IntRange(0), default=DEFAULT_SEED, show_default=True, help="For sample and split.")
@format_options
@read_options
@workers_option
def command(data: tuple[str, ...], output: Path, to: str, **settings: Any) -> None:
    """Turn DATA into Gemma 4 training sequences."""
    summary = convert_data(list(data), output, to=to, progress=True, **settings)
    print_summary(summary)
    click.echo(f"Wrote {output}.")
    if summary.held_out_output:
        click.echo(f"The held-out records are in {summary.held_out_output}.")
    if summary.rejected_file:
        click.echo(f"The rejected records and their reasons are in {summary.rejected_file}.")
    if to == "tokens" and summary.counts["images"] + summary.counts["audio clips"]:
        click.echo(
            "The media is in the columns images and audios, and input_ids holds only its placeholders."
            " gemma4-ft train reads both. Any other trainer needs a collator that does."
        )
    elif to == "tokens":
        click.echo("To train on it with plain TRL, set max_length=None, or TRL cuts every row at 1,024 tokens.")
