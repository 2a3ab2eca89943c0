"""Installs conda-forge packages where micromamba is missing. Usage: conda_create.py PREFIX SPEC..."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


asyncio.run(create(sys.argv[1], sys.argv[2:]))
# The library's threads are still running, and can crash an interpreter that shuts down in the usual way.
os._exit(0)
