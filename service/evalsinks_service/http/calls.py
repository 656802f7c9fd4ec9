"""What a handler is given, and how a route is declared."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from evalsinks_service.http.bodies import Budget
from evalsinks_service.http.problems import Refusal
from evalsinks_service.intake.intake import Intake
from evalsinks_service.metrics import Metrics
from evalsinks_service.queues.base import Queue
from evalsinks_service.registry.service import RegistryService
from evalsinks_service.settings import Role
from evalsinks_service.tokens import Identity, TokenStore


@dataclass
class Service:
    """The parts of a running service."""

    tokens: TokenStore
    queue: Queue
    intake: Intake
    metrics: Metrics
    budget: Budget
    routes: "Sequence[Route]"
    stopping: asyncio.Future[None]
    registry: RegistryService | None = None


@dataclass(slots=True)
class Call:
    """One request, whose token has the role that its route needs. Only a public route has no `identity`."""

    service: Service
    request: Request
    identity: Identity | None
    started: float = field(default_factory=time.monotonic)

    @property
    def id(self) -> str:
        """The `{id}` in the route's path."""
        return str(self.request.path_params["id"])

    def number(self, name: str, most: float) -> float | None:
        """A number from zero to `most` in the query, if it is there."""
        if not self.request.scope["query_string"] or (text := self.request.query_params.get(name)) is None:
            return None
        try:
            if 0 <= (value := float(text)) <= most:
                return value
        except ValueError:
            pass
        raise Refusal(400, "invalid", f"{name} must be a number from 0 to {most:,}.")


@dataclass(frozen=True)
class Route:
    """An endpoint of the API. Its handler's docstring goes into the OpenAPI document.

    `needs` lists the roles of which a token must have one; an admin has all.

    `parameters` names what it takes in the query and the headers, from `openapi.PARAMETERS`; another name in the query
    is refused. `takes` maps media types to the body's type, and `gives` statuses to the answer's; `str` is plain text.
    """

    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: str
    needs: Sequence[Role] | Literal["any token", "public"]
    handler: Callable[[Call], Awaitable[Response]]
    gives: Mapping[int, object]
    takes: Mapping[str, object] = field(default_factory=dict)
    parameters: Sequence[str] = ()


def as_json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
