"""The commands that look after a store: `verify` and `gc`."""

import click
from humanfriendly import format_size

from fairl_steps.api.experiment import Experiment
from fairl_steps.cli.options import examples, takes_experiment
from fairl_steps.core.progress import counted
from fairl_steps.lib.scores.wording import table


@click.command(epilog=examples("verify my.yaml"))
@takes_experiment
def verify(experiment: Experiment) -> None:
    """Check every file in the store against the hash that it was made with."""
    verified = experiment.verify()
    print(f"All {verified.files} files of {verified.results} results match their hashes.")


@click.command(epilog=examples("gc my.yaml", "gc my.yaml --delete"))
@takes_experiment
@click.option("--delete", is_flag=True, help="Delete what is listed.")
@click.option("--forget-missing", is_flag=True, help="Stop keeping the results of deleted experiments.")
def gc(experiment: Experiment, delete: bool, forget_missing: bool) -> None:
    """List what no experiment needs: unlinked results, abandoned checkpoints and caches."""
    found = experiment.gc(delete, forget_missing)
    if not found:
        print("Everything in the store is needed.")
        return
    print(table([[format_size(one.size), one.what, str(one.folder)] for one in found]))
    total = format_size(sum(one.size for one in found))
    if delete:
        print(f"\nDeleted {counted(len(found), 'folder')}, and freed {total}.")
    else:
        print(f"\n{total} in all. Nothing is deleted without --delete.")
