"""An environment with one package at a commit: its Python laid over the installed build, or over a build of our own."""

from collections.abc import Iterable

from packaging.utils import canonicalize_name

from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.base.words import counted, listed
from nightbench.envs.environment import Environment
from nightbench.envs.overlays import Installed, differing_files, files_in, overlaid
from nightbench.envs.package_builds import cached_build
from nightbench.envs.package_history import Layout, PackageHistory
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt, Way
from nightbench.specs.documents import repository_at
from nightbench.specs.envspec import Source, SpecFile

_TORCH = Source(repo="https://github.com/pytorch/pytorch.git", submodules=True)
_TRITON = Source(repo="https://github.com/triton-lang/triton.git")
_KNOWN = {"torch": _TORCH, **dict.fromkeys(("triton", "pytorch-triton", "pytorch-triton-rocm"), _TRITON)}


def source_of(name: str, specs: Iterable[SpecFile], runtime: Runtime) -> PackageAt | None:
    """With no commit yet. The setting `source` wins over the specs, and those over what is known."""
    name, settings = canonicalize_name(name), runtime.settings
    given = (text.split("=", 1) for text in reversed(settings.source))
    sources = [Source(repo=repo) for key, repo in given if canonicalize_name(key) == name]
    sources += [source for spec in specs for key, source in spec.source.items() if canonicalize_name(key) == name]
    sources.append(_KNOWN.get(name, Source()))
    if not (repo := next((source.repo for source in sources if source.repo), None)):
        return None
    build = next((source.build for source in sources if source.build), [])
    submodules = next((source.submodules for source in sources if source.submodules is not None), False)
    return PackageAt(name=name, repo=repository_at(repo, settings.root), build=build, submodules=submodules)


def without_credentials(package: PackageAt) -> PackageAt:
    return package.model_copy(update={"repo": without_url_credentials(package.repo)})


def with_package_at(environment: Environment, package: PackageAt, runtime: Runtime) -> Environment:
    history, installed = PackageHistory(package, runtime), Installed.of(package.name, environment, runtime)
    commit = history.resolve_ref(package.commit)
    layout, places = history.layout(commit, installed), installed.places
    below = f"the installed {installed.version}".strip() if places else "nothing"
    rivals = [history.resolve_ref(package.rival)] if package.rival else history.commits_of(installed)
    if (package.build and not places) or _must_be_built(package, rivals, layout, history):
        built, origin = cached_build(package, layout, history, environment, runtime)
        places, rivals, below = {path.name: path for path in built.iterdir()}, [origin], f"the build of {origin[:10]}"
    with failing_as(EnvironmentFailure, f"lay {package.label} over {below}"):
        old, new = files_in(places), history.export(commit, layout)
        # An installed file that none of these commits has was made by the build, and stays.
        tracked = history.installed_names([*rivals[:1], *filter(None, [history.find("HEAD")])], layout)
        names = package.files or sorted(new.keys() | (tracked & old.keys()))
        changes = {name: new.get(name) for name in differing_files(old, new, names)}
    runtime.console.say(f"{package.name} at {commit[:10]}: {counted(len(changes), 'file')} laid over {below}")
    return overlaid(environment, places, changes, runtime, without_credentials(package))


def _must_be_built(package: PackageAt, rivals: list[str], layout: Layout, history: PackageHistory) -> bool:
    """The installed build serves as long as the two sides do not differ in what it was built from."""
    if package.way is not Way.AS_NEEDED:
        return package.way is Way.BUILD
    paths = {path for rival in {*rivals[:1], *rivals[-1:]} for path in history.differing(rival, package.commit)}
    # Where no installed file differs, the sides would be the same without a build.
    is_built = layout.is_built or not any(map(layout.installed_name, paths))
    native = sorted(filter(layout.is_read_by_a_build, paths)) if is_built else []
    is_unknown = layout.is_built and not rivals
    if (native or is_unknown) and not package.build:
        why = f"differs from the other side in {listed(native, 3)}" if rivals else "may differ from the installed build"
        raise BadInput(
            f"{package.name} at {package.commit[:10]} {why}, which only a build can show. "
            f"Give an env spec with `build` in [source.{package.name}]"
        )
    return bool(native or is_unknown)
