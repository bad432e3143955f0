"""What a rule may know beyond the op itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tensorweld.ir.node import MultiOp, Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.rewrites.uses import RETURNED, Uses

_MOST_USERS = 256
"""A value's users are listed only up to this many, or each of n users would look at all n."""
_PENDING = object()

RENAMED_FROM: WeakKeyDictionary[Region, Sequence[Value]] = WeakKeyDictionary()
"""For a region that is another graph with its parameters renamed, that graph's results."""

T = TypeVar("T")
UseQueries = dict[tuple[Callable[["UseInfo", Node], Any], Node], Any]
"""A rule's queries about uses, and their results."""


class UsersPendingError(BaseException):
    """The users cannot be listed just now. The driver catches this and tries the rule later."""


class UseInfo:
    """The uses in a region, as one sweep presents them to rules."""

    def __init__(self, uses: Uses, lists_users: bool) -> None:
        self._users = uses.users
        self._lists_users = lists_users
        self.pending: set[Node] = set()
        """Replacements whose users still name the node that was replaced."""
        self.former_users: dict[Node, list[Node]] = {}
        """Users that a rule has replaced. It must decide alike on those that remain."""

    def users(self, node: Node) -> Any:
        users = self._users.get(node)
        if users is None or RETURNED in users:
            return None
        former = self.former_users.get(node, [])
        if isinstance(node, Value) and len(users) + len(former) > _MOST_USERS:
            return None
        return (*former, *users) if self._lists_users and node not in self.pending else _PENDING

    def used_once(self, node: Node) -> bool:
        users = self._users.get(node, {})
        return len(users) == 1 and RETURNED not in users and node not in self.former_users

    def use_count(self, node: Node) -> int:
        count = len(self._users.get(node, ()))
        return count and count + len(self.former_users.get(node, ()))

    def is_unchanged(self, queries: UseQueries) -> bool:
        """Whether these queries would have the same results now."""
        return all(query(self, node) == result for (query, node), result in queries.items())


def listed_in(queries: UseQueries) -> set[Node]:
    """The nodes whose users were asked for."""
    return {node for query, node in queries if query is UseInfo.users}


def is_waiting(queries: UseQueries) -> bool:
    return _PENDING in queries.values()


class Context:
    """The options of this run, and the uses in the region that holds the op."""

    def __init__(self, numerics: Numerics, native: bool, use_info: UseInfo) -> None:
        self.numerics = numerics
        self.native = native
        """Whether the result goes to our back end rather than to text."""
        self.parameter: int | None = None
        """The rule's own parameter, as the user may have set it."""
        self.use_info = use_info
        self.queries: UseQueries = {}

    def _query(self, query: Callable[[UseInfo, Node], T], node: Node) -> T:
        result = self.queries[query, node] = query(self.use_info, node)
        return result

    def users(self, node: Node) -> Sequence[Node] | None:
        """The node's distinct users; None if it is returned, new, or used by very many."""
        users: Sequence[Node] | None = self._query(UseInfo.users, node)
        if users is _PENDING:
            raise UsersPendingError
        return users and list(users)

    def used_results(self, op: MultiOp) -> set[int] | None:
        """The results that something reads; None if the op is too new for that to be known.

        Only this may justify dropping a result. Until the users are listed, another op may yet
        turn out to be this one, and bring its own readers.
        """
        users = self.users(op)
        return None if users is None else {user.index for user in users if isinstance(user, Result)}

    def used_once(self, node: Node) -> bool:
        """Whether one op uses the node, and its region does not return it."""
        return self._query(UseInfo.used_once, node)

    def use_count(self, node: Node) -> int:
        """How many ops use the node, counting its region's return. Zero for a new node."""
        return self._query(UseInfo.use_count, node)
