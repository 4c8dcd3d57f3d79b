"""A plugin with a Variable class of its own: `queue.SimpleQueue`, which is written in C.

The class says how a queue is saved, restored and rebuilt. That is all it takes for one to be filled under a
branch on data, and to leave the trace if each side has put as many items.
"""

import queue

import attrs
import torch
import treetrace
from treetrace import plugin_api as api

table = api.ModelTable("queues")


@attrs.define(eq=False)
class QueueVariable(api.ObjectVariable):
    waiting: tuple[api.Variable, ...] = ()

    def snapshot(self) -> api.Snapshot:
        return self.snapshot_with(items=self.waiting)

    def restore(self, snapshot: api.Snapshot) -> None:
        super().restore(snapshot)
        self.waiting = snapshot.items

    def create(self, builder: api.Builder) -> str:
        return builder.make(queue_of, *self.waiting)


def queue_of(*items):
    made = queue.SimpleQueue()
    for item in items:
        made.put(item)
    return made


def own(value: api.Variable) -> QueueVariable:
    if not isinstance(value, QueueVariable):
        raise api.Unsupported("A queue comes from outside, where another thread may use it.")
    return value


@table.model(queue.SimpleQueue)
def _new(t, /):
    return QueueVariable(queue.SimpleQueue)


@table.model(queue.SimpleQueue.put)
def _put(t, self, item, /):
    api.will_mutate(t, own(self))
    self.waiting += (item,)


@table.model(queue.SimpleQueue.get_nowait)
def _get(t, self, /):
    if not own(self).waiting:
        raise api.error(t, queue.Empty)
    api.will_mutate(t, self)
    first, self.waiting = self.waiting[0], self.waiting[1:]
    return first


def triage(x):
    jobs = queue.SimpleQueue()
    jobs.put(x)
    if x.sum() > 0:
        jobs.put(jobs.get_nowait() * 2)
    return jobs


if __name__ == "__main__":
    traced = treetrace.trace(triage, plugins=[table])
    for value in 1.0, -1.0:
        print(traced(torch.tensor(value)).get_nowait())
    print(len(traced.captures), "capture")
