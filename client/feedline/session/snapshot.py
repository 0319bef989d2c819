"""What a plan needs of this process, taken once so that every job of an epoch computes the same."""

import weakref

from feedline.session.environment import current_environment
from feedline.session.uploads import Sent, Uploader
from feedline.sources.memory import Items
from feedline_engine.functions.context import FSSPEC_SETTINGS, Context, changed_settings
from feedline_engine.functions.reach import Reach
from feedline_engine.operators.tuning import options_of
from feedline_engine.plan import Node, Payload
from feedline_engine.plan_codec import encode_plan
from feedline_engine.process.module_texts import ModuleTexts
from feedline_protocol.messages import Environment, Skeleton, Stamps

_latest_texts = ModuleTexts({})


class Snapshot:
    """The payloads, context, modules and environment of a plan, as they were when it was first uploaded.

    The trainer may change its variables meanwhile, and a job that takes over from a lost one must not see that.
    """

    environment: Environment

    def __init__(self) -> None:
        self._payloads: weakref.WeakKeyDictionary[Payload, Sent] = weakref.WeakKeyDictionary()
        self._context: Sent | None = None
        self._texts: Sent | None = None
        self._is_taken = False

    @property
    def context_id(self) -> int | None:
        return self._context.payload_id if self._context else None

    @property
    def texts_id(self) -> int | None:
        return self._texts.payload_id if self._texts else None

    def upload(self, uploader: Uploader, plan: Node) -> Skeleton:
        """Give the daemon all that it lacks, and return the plan with ids in place of its payloads."""

        def payload_id_of(node: Node) -> int:
            assert node.payload
            earlier = self._payloads.get(node.payload)
            sent = uploader.send_again(earlier, node.payload) if earlier else uploader.send(node)
            self._payloads[node.payload] = sent
            return sent.payload_id

        skeleton = encode_plan(plan, payload_id_of)
        if self._is_taken:
            self._context = self._context and uploader.send_again(self._context)
            self._texts = self._texts and uploader.send_again(self._texts)
        else:
            self._take(uploader, plan)
        return skeleton

    def _take(self, uploader: Uploader, plan: Node) -> None:
        nodes = [node for node in plan.walk() if node.payload and node.runs_user_code]
        context, owner = None, nodes[-1].payload if nodes else None
        if nodes or FSSPEC_SETTINGS in changed_settings():  # Readers of URLs need a context too.
            items = [node for node in plan.walk() if nodes and node.payload and isinstance(node.user, Items)]
            reaches = [self._reach(node) for node in nodes + items]
            context = Context.take(reaches, hidden=options_of(plan).get("worker_env", {}))
            self._context = uploader.send_context(context, owner)
        self.environment = current_environment(plan, context)
        # The texts are read even if this plan needs none, since they may be edited before one does.
        texts = _texts_of(self.environment.sources)
        if owner:
            self._texts = uploader.send_texts(texts, owner)
        self._is_taken = True

    def _reach(self, node: Node) -> Reach:
        assert node.payload
        sent = self._payloads[node.payload]
        sent.reach = sent.reach or Reach([node.user])
        return sent.reach


def _texts_of(stamps: Stamps) -> ModuleTexts:
    """Return the same object until this process imports or reloads a module, so that it is sent once."""
    global _latest_texts
    if (latest := _latest_texts).stamps != stamps:
        latest = _latest_texts = ModuleTexts(stamps, latest)
    return latest
