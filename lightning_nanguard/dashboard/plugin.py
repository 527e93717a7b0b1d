"""The NaNGuard tab: its routes under `/data/plugin/nanguard/`. TensorBoard imports this at every start."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Any

from tensorboard import errors, plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug.wrappers import Request, Response

from lightning_nanguard.dashboard import views
from lightning_nanguard.dashboard.heatmap import MEASURES, heatmap
from lightning_nanguard.dashboard.reader import Reader, Run
from lightning_nanguard.records import PLUGIN_NAME

_CONTENT_TYPES = {"js": "text/javascript", "css": "text/css"}


class NaNGuardPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._reader = Reader(context.data_provider)

    def is_active(self) -> bool:
        return False  # TensorBoard turns the tab on by itself once a run has data with our name

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        # The page polls by itself, so TensorBoard's reload button would do nothing.
        return base_plugin.FrontendMetadata(es_module_path="/static/main.js", tab_name="NaNGuard", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Callable[[Request], Response]] = {
            "/runs": self._runs,
            "/verdicts": self._verdicts,
            "/overview": self._overview,
            "/incident": self._incident,
            "/layers": self._layers,
        }
        for file in resources.files(__package__).joinpath("static").iterdir():
            if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
                routes[f"/static/{file.name}"] = partial(_static, file.read_bytes, content_type)
        return {route: Request.application(handler) for route, handler in routes.items()}

    def _runs(self, request: Request) -> Response:
        return _json(request, self._reader.names(_scope(request)))

    def _verdicts(self, request: Request) -> Response:
        runs = self._reader.outlines(_scope(request))
        return _json(request, [{"run": run.name, **views.verdict(run)} for run in runs])

    def _overview(self, request: Request) -> Response:
        return _json(request, views.overview(self._run(request)))

    def _incident(self, request: Request) -> Response:
        found = views.incident(self._run(request), _required(request, "id"))
        if found is None:
            raise errors.NotFoundError("this run has no such incident")
        # Given a dict, TensorBoard spells out any NaN that a foreign writer left in it.
        return http_util.Respond(request, found, "application/json")

    def _layers(self, request: Request) -> Response:
        measure = _required(request, "measure")
        if measure not in MEASURES:
            raise errors.InvalidArgumentError(f"measure must be one of {', '.join(MEASURES)}")
        start, end = _step(request, "start", -math.inf), _step(request, "end", math.inf)
        return _json(request, heatmap(self._run(request).of("layers"), measure, start, end))

    def _run(self, request: Request) -> Run:
        run = self._reader.run(_scope(request), _required(request, "run"))
        if not run.documents and not run.scalars:
            raise errors.NotFoundError("no run of that name has NaNGuard data")
        return run


def _scope(request: Request) -> dict[str, Any]:
    return {"ctx": plugin_util.context(request.environ), "experiment_id": plugin_util.experiment_id(request.environ)}


def _required(request: Request, name: str) -> str:
    if name not in request.args:
        raise errors.InvalidArgumentError(f"{name} is required")
    return request.args[name]


def _step(request: Request, name: str, default: float) -> float:
    try:
        return float(request.args.get(name, default))
    except ValueError:
        raise errors.InvalidArgumentError(f"{name} must be a number") from None


def _json(request: Request, content: Any) -> Response:
    return http_util.Respond(request, json.dumps(content, separators=(",", ":")), "application/json")


def _static(read: Callable[[], bytes], content_type: str, request: Request) -> Response:
    return http_util.Respond(request, read(), content_type)
