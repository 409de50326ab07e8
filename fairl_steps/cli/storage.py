"""The commands that look after a store: `verify` and `gc`."""

from argparse import Namespace

from humanfriendly import format_size

from fairl_steps.cli.options import places_of, plan_of
from fairl_steps.core.errors import UserError
from fairl_steps.core.files import files_under
from fairl_steps.core.store.artifacts import MANIFEST, damaged_files, read_manifest
from fairl_steps.core.store.garbage import delete, garbage, needs_of, size_of
from fairl_steps.core.store.links import PATTERNS
from fairl_steps.lib.scores.wording import table


def verify(arguments: Namespace) -> None:
    """Check every file in the store against the hash that it was made with."""
    plan, faults, files = places_of(arguments), [], 0
    folders = sorted(plan.store.root.glob("[!.]*-*/"))
    if not folders:
        raise UserError(f"there is nothing in {plan.store.root} to verify. Name the config whose results you mean.")
    for folder in folders:
        if (manifest := read_manifest(folder)) is None:
            faults.append(f"{folder / MANIFEST} is missing or cannot be read.")
            continue
        files += len(manifest["outputs"])
        for name in damaged_files(folder, manifest, trust_stamps=False):
            fault = "has changed" if (folder / name).exists() else "is missing"
            faults.append(f"{folder / name} {fault}. Restore it, or rebuild it with `-R {manifest['name']}`.")
        known = {folder / name for name in (*manifest["outputs"], MANIFEST)}
        faults += [
            f"{file} is not part of this result. Move it elsewhere."
            for file in files_under(folder)
            if file not in known
        ]
    links = (link for pattern in PATTERNS for link in plan.folder.glob(pattern) if link.is_symlink())
    faults += [f"{link} leads to a result that is gone." for link in links if not link.exists()]
    if faults:
        raise UserError("\n".join([f"{len(faults)} fault(s) in {plan.store.root}:", *faults]))
    print(f"All {files} files of {len(folders)} results match their hashes.")


def gc(arguments: Namespace) -> None:
    """List what no experiment needs: unlinked results, abandoned checkpoints and merge caches."""
    try:
        plan = plan_of(arguments)
    except UserError as error:
        plan = places_of(arguments)
        print(f"Going by the last runs alone, since the config cannot be planned now: {error}")
    needs = needs_of(plan, arguments.forget_missing)
    for record, folder in needs.missing.items():
        if not arguments.forget_missing:
            print(f"Keeping the results of {folder}, which cannot be seen. If it is gone, add --forget-missing.")
        elif arguments.delete:
            record.unlink()
    found = garbage(plan, needs)
    if not found:
        print(f"Everything in {plan.store.root} is needed.")
        return
    sizes = {folder: size_of(folder) for folder in found}
    print(table([[format_size(sizes[folder]), what, str(folder)] for folder, what in found.items()]))
    if not arguments.delete:
        print(f"\n{format_size(sum(sizes.values()))} in all. Nothing is deleted without --delete.")
        return
    # Measuring takes time, in which a run may have started.
    deleted = [
        folder
        for folder in garbage(plan, needs_of(plan, arguments.forget_missing))
        if folder in found and delete(plan.store, folder)
    ]
    print(f"\nDeleted {len(deleted)} folder(s), and freed {format_size(sum(map(sizes.__getitem__, deleted)))}.")
