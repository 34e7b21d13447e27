"""`sb3-nr import-config`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import check_writable, path_exists, write_atomically


def import_gnb_config(
    files: Annotated[
        list[Path],
        typer.Argument(exists=True, dir_okay=False, help="The gNB's config. Later files override earlier ones."),
    ],
    scenario_path: Annotated[
        Path | None, typer.Option("--out", dir_okay=False, help="The scenario's file.", show_default="print it")
    ] = None,
    slice_map_path: Annotated[
        Path | None, typer.Option("--slice-map-out", dir_okay=False, help="Also write a slice map, for `control`.")
    ] = None,
    cell_index: Annotated[int, typer.Option("--cell", min=0, help="The cell's index, if there are several.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
) -> None:
    """Convert the config of an OCUDU, srsRAN Project or OpenAirInterface gNB to a scenario."""
    from sb3_nr.ran.config_import import import_config

    imported = import_config(files, cell_index)
    outputs = [(scenario_path, imported.scenario_yaml), (slice_map_path, imported.slice_map_yaml)]
    used_paths = {path.resolve() for path in files}
    for path, text in outputs:
        if path is None:
            continue
        if path.resolve() in used_paths:
            raise InputError(f"{path}: is also the gNB's config or the other output; choose another file")
        used_paths.add(path.resolve())
        # Users edit both files, so a second import must not replace them unasked.
        if path_exists(path) and not overwrite and path.read_bytes() not in (b"", text.encode()):
            raise InputError(f"{path}: exists with other contents; pass --overwrite to replace it")
        check_writable(path)
    for path, text in outputs:
        if path is not None:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(text.encode())
    if scenario_path is None:
        print(imported.scenario_yaml, end="")
        return
    for note in imported.notes:
        print(note, file=sys.stderr)
    print(f"Wrote {scenario_path}. Replace its placeholder UEs with yours.")
