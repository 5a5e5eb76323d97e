"""`python conda_forge.py PREFIX SPEC` installs a package from conda-forge with py-rattler, which needs no conda."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, spec: str) -> None:
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(*sys.argv[1:]))
