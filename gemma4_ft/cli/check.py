__lazy_modules__ = ["gemma4_ft.check.checks", "gemma4_ft.check.meters", "gemma4_ft.model.device"]

import click

from gemma4_ft.check.checks import Check
from gemma4_ft.check.meters import quiet
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.device import Device, why_no_gpu
from gemma4_ft.model.sizes import SIZES


@click.command("check", epilog=f"Sizes: {', '.join(SIZES)}. By default, all.")
@click.argument("sizes", nargs=-1, type=click.Choice(list(SIZES), case_sensitive=False), metavar="[SIZE]...")
@click.option(
    "--device", "wanted", type=click.Choice(["auto", "cpu"]), default="auto", help="cpu runs a shrunken check."
)
def command(sizes: tuple[str, ...], wanted: str) -> None:
    """Prove the trainer on this machine's GPU, with random weights and no download.

    It checks gradients, 4 bits, planned against measured memory, and speed beside TRL. Paste its report into a bug.
    """
    device = Device.of("cpu") if wanted == "cpu" else Device.best()
    if device.is_cpu and wanted != "cpu":
        raise Gemma4Error(f"There is no usable GPU: {why_no_gpu()} For a shrunken check on the CPU, pass --device cpu.")
    device.avoid_fragmentation()
    quiet()
    check = Check(device)
    for line in check.lines(sizes or list(SIZES)):
        click.echo(line)
    if check.failures:
        raise Gemma4Error(f"These checks failed: {'; '.join(check.failures)}. Please report it, with the text above.")
    shrunken = ", shrunken on a CPU. That says nothing about a GPU" if device.is_cpu else ""
    click.echo(f"\nAll checks passed{shrunken}.")
