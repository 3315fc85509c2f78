"""From `inputs=` to named sets of feeds, and the profile that admits them."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from onnx_patch.graph.profile import Profile
from onnx_patch.graph.protos import fed_inputs
from trtgraft._library import MAX_RANK
from trtgraft.building.job import job_of_model
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import with_new_ends
from trtgraft.building.profile import (
    LARGEST_EXTENT,
    Shape,
    format_shape,
    format_shapes,
    holds_integers,
    resolve_profile,
    resolve_values,
)
from trtgraft.errors import InputError
from trtgraft.inputs import sizes
from trtgraft.inputs.files import Sample, files_in, is_archive, read_archive, read_sample
from trtgraft.inputs.fitting import Colours, Fitter, could_take
from trtgraft.inputs.made_up import Feeds, looks_like_picture, make_up, shapes_of
from trtgraft.runtime.specs import TensorSpec, host_array, in_order, input_specs

_Item = str | os.PathLike[str] | Mapping[str, Any]
InputSource = _Item | Sequence[_Item] | None

# Each set costs a run of the reference on the CPU.
_FILES_PER_FOLDER = 16
_CORNERS = {"opt shapes": 1, "smallest shapes": 0, "largest shapes": 2}


@dataclass(frozen=True)
class Inputs:
    """Feeds by the name of their set. `options` has a profile that admits them all.

    `notes` say what was assumed, and `files` were read, or for int8 may be.
    """

    sets: Mapping[str, Feeds]
    options: BuildOptions
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    make_usual: Callable[[], Feeds] | None = None
    """For made-up sets, which may be smaller than the opt shapes, or none at all."""
    given: tuple[_Item, ...] = ()
    """What the user gave, of which int8 reads more than `sets` hold."""

    @functools.cached_property
    def usual(self) -> Feeds:
        """The set to time."""
        return self.make_usual() if self.make_usual else next(iter(self.sets.values()))


def resolve_inputs(
    model: onnx.ModelProto | Sequence[TensorSpec],
    options: BuildOptions,
    inputs: InputSource = None,
    *,
    fill: bool = True,
) -> Inputs:
    """The sets for a model, or for an engine's inputs. With no `inputs` they are made up.

    A mapping or an .npz file is one set, taken as it is. Pictures and .npy files are fitted, and
    with `fill` an input that gets none of them is made up. The shapes become the model's profile
    if `options` has none.
    """
    specs, values, ended = _specs(model, options, inputs is None)
    colours = Colours(options.mean, options.std, options.bgr)
    reading = _Reading(specs, colours, options.precision == "int8")
    for item in _items(inputs):
        reading.add(item)
    given = [*reading.whole, *reading.fitted_sets(values, fill)]
    has_pictures = options.frame or any(each.saw_pictures for each in reading.fitters.values())
    has_pictures = has_pictures or (inputs is None and any(map(looks_like_picture, specs)))
    if (colours.normalises or colours.bgr) and not has_pictures:
        raise InputError("--mean, --std and --bgr apply to pictures, and --inputs gives none.")
    if inputs is None:
        return _made_up(ended, specs, values, options, colours)

    sets: dict[str, Feeds] = {}
    for label, feeds in given:
        name = f"{label} ({len(sets) + 1})" if label in sets else label
        try:
            sets[name] = _checked(feeds, specs)
        except InputError as error:
            raise (InputError(f"{name}: {error}") if len(given) > 1 else error) from None
    if isinstance(model, onnx.ModelProto) and not (_is_sized(model, options) or options.frame):
        options = _admitting(options, [_profile_of(model, feeds) for feeds in sets.values()])
    return Inputs(
        sets, options, tuple(reading.notes), tuple(reading.files), given=tuple(_items(inputs))
    )


def _profile_of(model: onnx.ModelProto, feeds: Feeds) -> dict[str, Shape]:
    """The shape flags that admit `feeds`. Integers that may be a shape give their values."""
    shapes = shapes_of(feeds)
    for value in fed_inputs(model.graph):
        array = feeds[value.name]
        listed = holds_integers(value, array.size) and 0 < array.size <= MAX_RANK
        if listed and array.min() >= 0 and array.max() <= LARGEST_EXTENT:
            shapes[value.name] = tuple(array.tolist())
    return shapes


def _is_sized(model: onnx.ModelProto, options: BuildOptions) -> bool:
    return options.has_shapes or bool(job_of_model(model).frames)


def _specs(
    model: onnx.ModelProto | Sequence[TensorSpec], options: BuildOptions, is_made_up: bool
) -> tuple[Sequence[TensorSpec], Profile, onnx.ModelProto | None]:
    """The inputs, the ranges of those that hold shapes, and the model that has these inputs."""
    if not isinstance(model, onnx.ModelProto):
        return model, {}, None
    is_sized = _is_sized(model, options) or (is_made_up and not options.frame)
    profile: Profile = resolve_profile(model, options) if is_sized else {}
    sizes.refuse_impossible(model, profile)
    values = resolve_values(model, options)
    if options.frame:
        ended = with_new_ends(model, options)
        model, profile = ended.model, ended.profile
    return input_specs(model, profile), values, model


def _made_up(
    model: onnx.ModelProto | None,
    specs: Sequence[TensorSpec],
    values: Profile,
    options: BuildOptions,
    colours: Colours,
) -> Inputs:
    """Sets at the opt, smallest and largest shapes, as far as these differ and are in reach."""
    profile = {s.name: (s.min_shape or (), s.opt_shape or (), s.max_shape or ()) for s in specs}
    sets: dict[str, Feeds] = {}
    seen: list[tuple[sizes.Shapes, sizes.Shapes]] = []
    notes = []
    corners = _CORNERS if model and options.check != "off" else {}
    for name, index in corners.items():
        wanted, held = sizes.corner(profile, index), sizes.corner(values, index)
        if not model or (wanted, held) in seen:
            continue
        seen.append((wanted, held))
        shapes = sizes.within_limits(model, sizes.corner(profile, 0), wanted)
        if shapes != wanted:
            instead = f"{format_shapes(shapes)} stands in" if shapes else "they are not checked"
            notes.append(
                f"The {name}, {format_shapes(wanted)}, are beyond the check's limits of "
                f"{sizes.LIMITS}, so {instead}. --inputs are checked at any size."
            )
            if shapes is None or (shapes, held) in seen:
                continue
            seen.append((shapes, held))
        sets[name if shapes == wanted else f"{name}, reduced"] = make_up(
            specs, shapes, held, colours, seed=len(sets)
        )
    usual = sizes.corner(profile, 1), sizes.corner(values, 1)
    return Inputs(sets, options, tuple(notes), (), lambda: make_up(specs, *usual, colours))


def _items(inputs: InputSource) -> list[_Item]:
    if inputs is None:
        return []
    items: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not items or not all(isinstance(item, str | os.PathLike | Mapping) for item in items):
        raise InputError("inputs takes a path, arrays by input name, or a list of these.")
    return items


def _checked(feeds: Mapping[str, Any], specs: Sequence[TensorSpec]) -> Feeds:
    arrays = {}
    for spec, value in zip(specs, in_order(feeds, specs), strict=True):
        arrays[spec.name] = array = host_array(value, spec)
        spec.check(array.dtype, array.shape)
    return arrays


def _admitting(options: BuildOptions, profiles: list[dict[str, Shape]]) -> BuildOptions:
    """The first set's shapes are the usual ones."""
    low, high = {}, {}
    for name in profiles[0]:
        shapes = [profile[name] for profile in profiles]
        if len({len(shape) for shape in shapes}) > 1:
            raise InputError(f"The sets of inputs give {name!r} different numbers of axes.")
        axes = list(zip(*shapes, strict=True))
        low[name], high[name] = tuple(map(min, axes)), tuple(map(max, axes))
    return replace(options, min_shapes=low, opt_shapes=profiles[0], max_shapes=high)


class _Reading:
    """Sorts what was given into whole sets, samples for a named input, and other samples."""

    def __init__(self, specs: Sequence[TensorSpec], colours: Colours, is_int8: bool) -> None:
        self.whole: list[tuple[str, Mapping[str, Any]]] = []
        self.notes: list[str] = []
        self.files: list[Path] = []
        self.fitters = {spec.name: Fitter(spec, colours) for spec in specs}
        self._specs, self._colours, self._is_int8 = specs, colours, is_int8
        self._named: dict[str, list[tuple[str, Sample]]] = {}
        self._unnamed: list[tuple[Path, Sample]] = []

    def add(self, item: _Item) -> None:
        if isinstance(item, Mapping):
            self.whole.append(("given inputs", item))
            return
        path = Path(item)
        name, equals, rest = os.fspath(item).partition("=")
        is_named = bool(equals) and not path.exists()
        if is_named and name not in self.fitters:
            raise InputError(f"{item} is no file, and {name!r} is no input. {self._takes()}")
        for file in self._files(Path(rest).expanduser() if is_named else path):
            self.files.append(file)
            if is_archive(file):
                if is_named:
                    raise InputError(f"{file} names its arrays itself: leave out '{name}='.")
                self.whole.append((file.name, read_archive(file)))
            elif is_named:
                self._named.setdefault(name, []).append((file.name, read_sample(file)))
            else:
                self._unnamed.append((file, read_sample(file)))

    def fitted_sets(self, values: Profile, fill: bool) -> list[tuple[str, Feeds]]:
        """The first sample of each input makes a set, then the second. A lone one is in all."""
        columns = {name: self.fitters[name].fit(each) for name, each in self._assigned().items()}
        count = max(map(len, columns.values()), default=0)
        if any(1 < len(column) < count for column in columns.values()):
            counts = ", ".join(f"{len(column)} for {name!r}" for name, column in columns.items())
            raise InputError(f"The samples do not pair up: there are {counts}.")
        self.notes += [note for fitter in self.fitters.values() for note in fitter.notes]
        sets: list[tuple[str, Feeds]] = []
        for index in range(count):
            row = {name: column[index % len(column)] for name, column in columns.items()}
            feeds = {name: array for name, (_, array) in row.items()}
            if fill:
                feeds = {**self._made_up_beside(feeds, values), **feeds}
            sets.append((", ".join(label for label, _ in row.values()), feeds))
        if sets and fill:
            self.notes += [
                f"Input {name!r} is made up. Give it a file with --inputs {name}=PATH."
                for name in self.fitters
                if name not in columns and name not in values
            ]
        return sets

    def _files(self, path: Path) -> list[Path]:
        if not path.exists():
            raise InputError(f"{path}: No such file or directory")
        if not path.is_dir():
            return [path]
        files = files_in(path)
        if len(files) > _FILES_PER_FOLDER:
            self.notes.append(
                f"Of {len(files)} files in {path}, the first {_FILES_PER_FOLDER} are used."
            )
        self.files += files[_FILES_PER_FOLDER:] if self._is_int8 else []
        return files[:_FILES_PER_FOLDER]

    def _assigned(self) -> dict[str, list[tuple[str, Sample]]]:
        """A sample goes to the input that its file is named after, or to the only one it fits."""
        assigned = {name: list(samples) for name, samples in self._named.items()}
        free = [spec for spec in self._specs if spec.name not in self._named]
        for path, sample in self._unnamed:
            takers = [spec for spec in free if spec.name == path.stem]
            takers = takers or [spec for spec in free if len(free) == 1 or could_take(spec, sample)]
            if not takers:
                raise InputError(f"{path} fits no input that lacks a file. {self._takes()}")
            if len(takers) > 1:
                names = " and ".join(repr(spec.name) for spec in takers)
                raise InputError(
                    f"{path} fits {names} alike. Name each, as in --inputs {takers[0].name}={path}."
                )
            assigned.setdefault(takers[0].name, []).append((path.name, sample))
        return assigned

    def _made_up_beside(self, feeds: Feeds, values: Profile) -> Feeds:
        """The other inputs, whose named axes follow those of `feeds`."""
        extents = {
            axis: extent
            for spec in self._specs
            if spec.name in feeds
            for axis, extent in zip(spec.shape, feeds[spec.name].shape, strict=False)
            if isinstance(axis, str)
        }
        others = [
            replace(
                spec,
                shape=tuple(extents.get(a, a) if isinstance(a, str) else a for a in spec.shape),
            )
            for spec in self._specs
            if spec.name not in feeds
        ]
        shapes = {spec.name: spec.opt_shape or () for spec in others}
        return make_up(others, shapes, sizes.corner(values, 1), self._colours)

    def _takes(self) -> str:
        listed = ", ".join(f"{spec.name!r} of {format_shape(spec.shape)}" for spec in self._specs)
        return f"The model takes {listed}."
