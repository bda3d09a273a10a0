import sys
import tempfile
from pathlib import Path

import click

from .crowd import run_crowd
from .storm import real, run_storm, scripted
from .tenants import run_tenants

PARTS = {
    "scripted": lambda home, seed: run_storm(home, scripted(10_000, rounds=4), seed),
    "SmolLM2": lambda home, seed: run_storm(home, real(300, kills=10), seed),
    "tenants": lambda home, seed: run_tenants(home, 300, 3, seed, real=True),
    "crowd": lambda home, seed: run_crowd(home, 1000),
}


@click.command()
@click.option("--seed", default=0)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(seed, parts):
    kept = True
    for name in parts or PARTS:
        home = Path(tempfile.mkdtemp(prefix="chaos-"))
        print(f"\n{name} (the server's log is in {home})", flush=True)
        report = PARTS[name](home, seed)
        for figure, value in report.figures.items():
            print(f"  {figure}: {value}")
        for promise, broken in report.violations.items():
            print(f"  BROKEN {len(broken)} time(s): {promise}; first: {broken[0]}" if broken else f"  kept: {promise}")
            kept = kept and not broken
    sys.exit(0 if kept else 1)


if __name__ == "__main__":
    main()
