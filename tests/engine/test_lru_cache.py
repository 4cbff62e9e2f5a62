"""The least-recently-used cache."""

from timbrel.utils.lru_cache import LruCache


def test_eviction_respects_capacity_and_keeps_recently_used_entry():
    cache = LruCache(64)
    for index in range(200):
        assert cache.get_or_create("reused", lambda index=index: index) == 0
        cache.get_or_create(index, object)
    assert len(cache) == 64
