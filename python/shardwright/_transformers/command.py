"""`shardwright policy FOLDER`, which prints a load's implied rules for use without Python."""

import argparse
import contextlib
import os
import sys

from .._errors import Error, UsageError


def policy_text(folder: str, class_name: str | None) -> str:
    """The model is built on the meta device, from a class that Transformers itself has."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UsageError(f"this command needs PyTorch and Transformers: {error}") from None
    from .. import _core
    from .._ranks.groups import Call
    from .listing import read_listing
    from .loading import Translator

    if "://" in folder or not _core.is_present(f"{folder}/config.json"):
        raise UsageError(f"{_core.printable(folder)}: is no local folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{folder}: Transformers cannot read its config.json, and a folder's own code is never "
            f"run: {str(error).splitlines()[0]}"
        ) from None
    class_name = class_name or next(iter(config.architectures or ()), None)
    kind = getattr(transformers, class_name or "", None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        lack = f"has no model class {class_name!r}" if class_name else "is not told the class"
        raise UsageError(f"{folder}: Transformers {lack}; name one with --class")
    with torch.device("meta"):
        model = kind(config)
    rows, format, found = _core.list_tensors(Call("alone").core, folder, _core.Policy(), True, True)
    translator = Translator()
    translator.add("", [model])
    text, _ = translator.translate(read_listing(rows), "", format, found, drops=True)
    heading = f"# Into {class_name}, as Transformers {transformers.__version__} reads it.\n"
    return heading + (text or "rules: []\n")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "shardwright policy",
        description="Prints the policy that turns a Transformers folder into its model's tensors.",
    )
    parser.add_argument("folder", metavar="FOLDER", help="a local folder with a config.json")
    parser.add_argument(
        "--class",
        dest="class_name",
        metavar="NAME",
        help="the model's class; by default the first of config.json's architectures",
    )
    given = parser.parse_args(arguments)
    try:
        # Some libraries that Transformers imports log to the standard output.
        with contextlib.redirect_stdout(sys.stderr):
            text = policy_text(os.path.expanduser(given.folder), given.class_name)
    except Error as error:
        print(f"shardwright: error: {error}", file=sys.stderr)
        return 2
    sys.stdout.write(text)
    return 0
