"""The rules that keep checkpoints for their readers, and rows in Redis."""

from tests.simulator.mutations.mutation import COORDINATOR, HOST, READER, STAMPS, Mutation

MUTATIONS = [
    # Leases
    Mutation(
        "the master spares the files of a lease",
        "jobdir/leases.py",
        "if name in held:",
        "if False:",
        READER,
    ),
    Mutation(
        "a reader looks at the record again after writing its lease",
        "jobdir/leases.py",
        "            record = self._log.newest()\n            if record and any(",
        "            if record and any(",
        READER,
    ),
    Mutation(
        "a lease runs out",
        "jobdir/leases.py",
        "return lease if lease and self._clock() < lease.until else None",
        "return lease",
        READER,
    ),
    Mutation(
        "a renewal that lands after the lease has run out does not count",
        "jobdir/leases.py",
        "if self._clock() >= lease.until:",
        "if False:",
        READER,
    ),
    Mutation(
        "a lease whose renewal came too late is removed",
        "jobdir/leases.py",
        "            self.release(name)\n            return False",
        "            return False",
        "tests/jobdir/test_leases.py",
    ),
    # Redis
    Mutation(
        "only cuts go to Redis",
        "ps/snapshot_policy.py",
        "return is_cut",
        "return True",
    ),
    Mutation(
        "a filling cache asks for a snapshot",
        "ps/shard_owner.py",
        "leaving or state.wants_snapshot",
        "leaving",
        HOST,
    ),
    Mutation(
        "a filling cache asks for a cut",
        "master/core/shard_tracker.py",
        "any(report.wants_cut for report in self.reports)",
        "False",
        COORDINATOR,
    ),
    Mutation(
        "a chunk applies only after its predecessor",
        "redis/store/keys.py",
        "if (redis.call('HGET', key, 'stamp') or '') ~= ARGV[1] then return 0 end",
        "",
        STAMPS,
    ),
    Mutation(
        "a large chunk applies only after its predecessor",
        "redis/store/keys.py",
        "redis.call('HSET', key, 'veto', 1) redis.call('HDEL', key, 'veto')",
        "",
        STAMPS,
    ),
    Mutation(
        "a large chunk that lands out of turn voids the stamp",
        "redis/store/keys.py",
        "is_next and ARGV[2] or 'rebuilding:torn'",
        "ARGV[2]",
        STAMPS,
    ),
    Mutation(
        "rows under another stamp are not used",
        "redis/store/mirror.py",
        "reading.stamps.items() if not self._is_expected(p, stamp)]",
        "reading.stamps.items() if False]",
        STAMPS,
    ),
]
