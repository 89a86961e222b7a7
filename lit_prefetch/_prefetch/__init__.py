"""Read any source of batches ahead on a thread, and copy its batches to the GPU on a side stream.

Start with these, in this order:

- ``source.py``: what a source of batches is.
- ``producer.py``: the thread and its bounded queue.
- ``transfer.py``: the copy on a side stream.
- ``pipeline.py``: one pass, which joins those three.
- ``reader.py``: all the passes over one loader.

The other modules keep reading ahead from doing harm:

- ``draw_watch.py``: random draws keep their order.
- ``copying.py``: a source cannot overwrite a batch that waits.
- ``fork_barrier.py`` and ``cuda.py``: a forked worker neither hangs nor aborts.
- ``backoff.py``: a thread that makes the loop slower is not used.

``deferred.py`` lets a tensor travel in a smaller form. ``background.py`` is the producer alone, for any iterable.
"""
