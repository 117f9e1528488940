"""The command line, as its help tells it."""

import functools
import re
import subprocess

from pages import BINARY


@functools.cache
def usage(*command):
    """The subcommands and the flags of a command, by its help."""
    text = subprocess.check_output([BINARY, *command, "--help"], text=True)
    listing = text.partition("Commands:\n")[2].partition("\n\n")[0]
    subcommands = re.findall(r"^  ([a-z-]+)", listing, re.MULTILINE) + re.findall(
        r"alias: ([a-z-]+)", listing
    )
    # Release 0.1.0 showed this name, which the help now hides.
    subcommands += [] if command else ["add-back"]
    flags = re.findall(r"(?:^ {2}-\w, |^ {6}|alias:\s+)(--[a-z0-9-]+)", text, re.MULTILINE)
    return subcommands, flags + re.findall(r"^  (-\w), ", text, re.MULTILINE)
