"""Reads pip's configuration, and words it for pip or for uv, which reads none of it."""

import configparser
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import declare_url_credentials

SOURCE_KEYS = ("index-url", "extra-index-url", "find-links", "no-index")
_UV_SOURCES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
# These would send the install somewhere other than our environment, or hide its errors.
_NOT_PASSED_ON = ("target", "prefix", "root", "user", "python", "require-virtualenv", "config-file", "quiet")
_UV_NOT_PASSED_ON = ("UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_OVERRIDE", "UV_TORCH_BACKEND")
_ON = ("1", "true", "yes", "on", "y", "t")
_UV_NAMES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "retries": "UV_HTTP_RETRIES",
    "uploaded-prior-to": "UV_EXCLUDE_NEWER",
}


def _config_files(variables: Mapping[str, str]) -> list[Path]:
    """The files that pip would read, in its order: later ones win."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep)
    paths = [Path(folder, "pip.conf") for folder in (*shared, "/etc")]
    if not (named and os.path.exists(named)):
        user_folders = (Path.home() / ".pip", platformdirs.user_config_path("pip"))
        paths += [folder / "pip.conf" for folder in user_folders]
    return [*paths, Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]


def _absolute(location: str) -> str:
    return location if "://" in location else os.path.abspath(location)


def _key(name: str) -> str:
    key = name.lower().replace("_", "-").removeprefix("--")
    return "timeout" if key == "default-timeout" else key


@dataclass(frozen=True)
class PipConfig:
    options: Mapping[str, str]
    uv_variables: Mapping[str, str]

    @classmethod
    def read(cls, variables: Mapping[str, str]) -> Self:
        sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
        for path in _config_files(variables):
            parser = configparser.RawConfigParser()
            try:
                parser.read(path, encoding="utf-8-sig")
            except (configparser.Error, UnicodeDecodeError) as error:
                raise EnvironmentFailure(f"pip's configuration in {path} is invalid: {error}") from error
            for name in sections.keys() & parser.sections():
                sections[name] |= {_key(key): value for key, value in parser.items(name)}
        from_variables = {_key(name[4:]): value for name, value in variables.items() if name.startswith("PIP_")}
        layers = (sections["global"], sections["install"], from_variables)
        options = {k: v.strip() for layer in layers for k, v in layer.items() if v and k not in _NOT_PASSED_ON}
        for value in options.values():
            declare_url_credentials(value)
        uv = {k: v for k, v in variables.items() if k.startswith("UV_") and k not in _UV_NOT_PASSED_ON}
        return cls(options, uv)

    @property
    def names_sources(self) -> bool:
        return any(key in self.options for key in SOURCE_KEYS) or any(map(self.uv_variables.get, _UV_SOURCES))

    def values(self, key: str) -> list[str]:
        return self.options.get(key, "").split()

    def with_option(self, key: str, value: str) -> Self:
        """As on pip's command line: an index replaces the configured one, and other values join those there are."""
        if key == "index-url":
            uv = {k: v for k, v in self.uv_variables.items() if k not in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")}
            return type(self)({**self.options, key: value}, uv)
        if key == "find-links" and "://" not in value:
            value = Path(value).as_uri()  # the list is split at spaces
        values = [value] if key == "no-index" else [*self.values(key), value]
        return type(self)({**self.options, key: " ".join(values)}, self.uv_variables)

    def without_sources(self) -> Self:
        options = {key: value for key, value in self.options.items() if key not in SOURCE_KEYS}
        uv = {name: value for name, value in self.uv_variables.items() if name not in _UV_SOURCES}
        return type(self)(options, {**uv, "UV_NO_CONFIG": "1"})

    def for_pip(self) -> dict[str, str]:
        return {f"PIP_{key.upper().replace('-', '_')}": value for key, value in self.options.items()}

    def uv_flags(self) -> list[str]:
        """The options for which uv has no variable."""
        flags = [f"--{key}" for key in ("no-index", "pre") if self.options.get(key, "").lower() in _ON]
        flags += [f"--constraint={_absolute(name)}" for name in self.values("constraint")]
        return flags + [f"--{key}={value}" for key in ("only-binary", "no-binary") for value in self.values(key)]

    def for_uv(self) -> dict[str, str]:
        """The configuration as uv's variables. What the user set for uv wins; lists of further sources are joined."""
        variables = {name: " ".join(self.values(key)) for key, name in _UV_NAMES.items() if key in self.options}
        if links := [link for link in self.values("find-links") if "://" in link or os.path.exists(link)]:
            variables["UV_FIND_LINKS"] = ",".join(map(_absolute, links))
        if self.options.get("keyring-provider") in ("import", "subprocess"):
            variables["UV_KEYRING_PROVIDER"] = "subprocess"  # the only way that uv has
        if timeout := self.options.get("timeout", "").partition(".")[0]:
            variables["UV_HTTP_TIMEOUT"] = timeout
        # pip's rule. uv's own is the first index that has the name.
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
        for name, value in self.uv_variables.items():
            separator = {"UV_EXTRA_INDEX_URL": " ", "UV_FIND_LINKS": ","}.get(name)
            variables[name] = separator.join([value, variables[name]]) if separator and name in variables else value
        return variables
