"""Write the bundled models into a folder."""

import argparse
from pathlib import Path

from specparity.engine.settings import TARGET_TRAITS
from specparity.golden.recipe import adapters, drafters, targets
from specparity.golden.recipe.core import make_core
from specparity.golden.recipe.tokenizer import save_tokenizer

RECIPES = {
    **{name: getattr(targets, name) for name in TARGET_TRAITS},
    **{name: drafters.recipe(name).build for name in drafters.DRAFTERS},
    **{recipe.__name__: recipe for recipe in (adapters.lora_a, adapters.lora_b, adapters.lora_repeat)},
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m specparity.golden.recipe", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(RECIPES)}")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in RECIPES]:
        parser.error(f"no model is named {unknown[0]!r}; choose from {', '.join(RECIPES)}")
    core = make_core()
    for name in args.names or RECIPES:
        checkpoint = RECIPES[name](core)
        try:
            checkpoint.save(args.folder / name)
        except OSError as error:
            parser.error(str(error))
        if "model.embed_tokens.weight" in checkpoint.weights:
            save_tokenizer(args.folder / name)


if __name__ == "__main__":
    main()
