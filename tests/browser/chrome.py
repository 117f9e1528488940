"""Starts the Chromium that is installed."""

import os
import shutil


def launch(playwright):
    path = os.environ.get("ALLOT_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "there is no chromium on PATH; install it, or set ALLOT_CHROMIUM"
    return playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
