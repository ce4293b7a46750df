__lazy_modules__ = ["gemma4_ft.train.job"]

import json

import click

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.recipe.presets import bundled_names, load_recipe
from gemma4_ft.recipe.schema import Recipe, recipe_schema
from gemma4_ft.report.text import printable
from gemma4_ft.train.job import plan_recipe, train_recipe


def _print_schema(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(json.dumps(recipe_schema(), indent=2))
        context.exit()


class _Train(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The other commands take --model and --output, so people try them here."""
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            key = error.option_name.lstrip("-").replace("-", "_")
            key = f"format.{key}" if hasattr(FormatOptions, key) else key
            if key.partition(".")[0] not in Recipe.model_fields:
                raise
            raise click.UsageError(
                f"train takes {error.option_name} as a recipe key. Write {key}=VALUE.", ctx
            ) from None


@click.command("train", cls=_Train, epilog=f"Bundled recipes: {', '.join(bundled_names())}.")
@click.argument("recipe")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--dry-run", is_flag=True, help="Show the data, length and memory of the job. Needs no weights.")
@click.option("--memory", metavar="SIZE", help="Plan for a card of this size, such as 24GB.")
@click.option("--overwrite", is_flag=True, help="Replace the run in the output folder, once the new one is finished.")
@click.option(
    "--schema",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_schema,
    help="Print the JSON Schema of recipes.",
)
def command(recipe: str, overrides: tuple[str, ...], dry_run: bool, memory: str | None, overwrite: bool) -> None:
    """Train a LoRA adapter. RECIPE is a YAML file or the name of a bundled recipe.

    After an interruption, the same command continues from the last checkpoint.
    """
    loaded = load_recipe(recipe, [*overrides, *([f"memory.limit={memory}"] if memory else [])])
    if not dry_run:
        train_recipe(loaded, overwrite=overwrite)
        return
    overview = plan_recipe(loaded)
    click.echo(printable("\n".join(overview.lines())))
    if not overview.fits:
        raise Gemma4Error(overview.remedy())
