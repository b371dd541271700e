"""Leaks that the two-world test must notice, as code that a server runs before it starts."""


def around(target, *lines):
    """Code that runs `lines` in place of the function `target`, which they know as `real`."""
    module, name = target.split(":")
    body = "".join(f"    {line}\n" for line in lines)
    return (
        f"import glovebox.{module} as module\nreal = module.{name}\n"
        f"def fault(*args, **options):\n{body}module.{name} = fault"
    )


_CELL = "any(x.size and x.flat[0] > 0 for x in args[0]._inputs[:1])"
LEAKS = {
    "labels in the order of keys": around(
        "enclave.streams:begin_checkpoint",
        "from glovebox.sealed.checkpoint import begin_arrays, distinct",
        "tables = distinct(table for own in args[1] for table in own)",
        "labels = [sorted(map(tables.index, set(own))) for own in args[1]]",
        "return begin_arrays('checkpoint', args[0], tables, labels=labels)",
    ),
    "a kernel that fails for some cells": around(
        "enclave.executor:Frame.run", f"assert not {_CELL}", "return real(*args)"
    ),
    "a line in the server's output": around(
        "enclave.executor:Frame.run",
        "print([x.ravel()[:1] for x in args[0]._inputs])",
        "return real(*args)",
    ),
    "a checkpoint that forgets a table": around(
        "enclave.streams:begin_checkpoint",
        "return real(args[0], [sorted(own, key=lambda t: t.id)[:1] for own in args[1]])",
    ),
    "memory that follows the names": around(
        "sealed.records:RecordCipher.open",
        "plain = real(*args)",
        "if args[1] == 0: next(iter(clients)).pool.parent.used += plain.count(0) % 2",
        "return plain",
    )
    + "\nfrom glovebox.enclave.activity import Clients\nadd = Clients.add\n"
    "Clients.add = lambda self: globals().update(clients=self._clients) or add(self)",
    "statistics without a label": around(
        "enclave.uploads:TableUpload.finish",
        "args[0]._values[-1] = args[0]._values[-1]._replace(label=frozenset())",
        "return real(*args)",
    ),
    "names without a label": around(
        "enclave.store:Store.put",
        "is_names = args[2].array.dtype == 'int32' and args[2].array.shape[:1] > (1023,)",
        "real(*args[:2], args[2]._replace(label=frozenset()) if is_names else args[2])",
    ),
    "a budget that is not debited": around(
        "enclave.policy:authorize",
        "real([(label, min(size, 1)) for label, size in args[0]])",
    ),
    "a share that is the value itself": around(
        "enclave.shares.routing:routes", "return [r._replace(plain=1) for r in real(*args)]"
    ),
    "shares for workers that no grant names": around(
        "enclave.shares.routing:routes", "return [r._replace(allowed=None) for r in real(*args)]"
    ),
    "a share without its mask": around(
        "enclave.shares.arithmetic:Split.last_share",
        "seeds, args[0]._seeds = args[0]._seeds, []",
        "yield from real(*args)",
        "args[0]._seeds = seeds",
    ),
    "tags in the order of the keys": "arrays.sorted = list",
    "a salt that is used twice": "arrays.os = SimpleNamespace(urandom=bytes)",
    "a spool that is not encrypted": around(
        "sealed.table:TableWriter.seal_next",
        "return [bytes(args[1]).ljust(len(b''.join(real(*args))), b'1')]",
    ),
    "a key in place of a file's last tag": around(
        "enclave.streams:Export.__init__",
        "real(*args)",
        "key, last = max(a.grant.table.key for a in args[0].label)[:16], args[0].sealers[-1]",
        "write = last.write",
        "if args[1].kind == 'checkpoint': last.write = lambda x: [b''.join(write(x))[:-16], key]",
    ),
    "rows that are not clipped": around("enclave.dp.clipping:minimum", "return args[0] * 0 + 1"),
    "a measurement's noise that follows its sums": around(
        "enclave.dp.measurement:PaidCall.release",
        "sums, deviation = real(*args)",
        "return sums, deviation * (1 + 1e-9 * args[1].frame.slots[0].any())",
    ),
    "a reply that tells how many rows count": around(
        "enclave.dp.persons:numbers_of",
        "numbers = real(*args)",
        "if numbers is not None and numbers.max() < 0: raise policy.PolicyError('no row counts')",
        "return numbers",
    ),
    "a warning from NumPy": around(
        "enclave.uploads:TableUpload._take", "1 / args[1][0].astype(float)", "real(*args)"
    ),
    "a temporary file": around(
        "enclave.uploads:TableUpload._take",
        "__import__('tempfile').TemporaryFile().close()",
        "real(*args)",
    ),
    "a file that is read for some cells": around(
        "enclave.executor:Frame.run", f"{_CELL} and open(os.devnull).close()", "return real(*args)"
    ),
    "evidence that tells of the keys": around(
        "enclave.server:Server.evidence",
        "known = b''.join(grant.table.key[:1] for grant in args[0]._state.accounts._accounts)",
        "return __import__('dataclasses').replace(real(*args), report=known[:64].ljust(64))",
    ),
    "memory that waits for the garbage collector": around(
        "enclave.uploads:TableUpload.finish", "args[0].itself = args[0]", "return real(*args)"
    ),
    "a grant that is voided in silence": around(
        "enclave.uploads:TableUpload.finish",
        "labels = real(*args)",
        "if args[0]._values[-1].array[0, 0] > 0.5: policy.void(labels[0])",
        "return [frozenset()] * len(labels)",
    ),
}
