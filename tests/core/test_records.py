import random
from datetime import timedelta

from clawback.core.records import EVICTION_BATCH_SIZE, RETAINED_KEY_COUNT, ProcessedKeys
from tests.support.home import NOW


def create_inputs(input_count):
    return [(f"key-{index}", NOW + timedelta(seconds=index // 3)) for index in range(input_count)]


def test_evicted_keys_are_not_replayed_in_any_order():
    inputs, processed_keys = create_inputs(3 * RETAINED_KEY_COUNT), ProcessedKeys()
    random.Random(1).shuffle(inputs)
    for key, timestamp in inputs:
        processed_keys.mark_processed(key, timestamp)
    processed_keys = ProcessedKeys.model_validate_json(processed_keys.model_dump_json())
    assert len(processed_keys.keys) < RETAINED_KEY_COUNT + EVICTION_BATCH_SIZE
    assert all(processed_keys.is_processed(key, timestamp) for key, timestamp in inputs)


def test_no_input_is_skipped_in_chronological_order():
    processed_keys = ProcessedKeys()
    for key, timestamp in create_inputs(3 * RETAINED_KEY_COUNT):
        assert not processed_keys.is_processed(key, timestamp)
        processed_keys.mark_processed(key, timestamp)


def test_new_key_with_equal_timestamp_is_not_processed():
    processed_keys = ProcessedKeys()
    for index in range(2 * RETAINED_KEY_COUNT):
        processed_keys.mark_processed(str(index), NOW)
    assert not processed_keys.is_processed("new", NOW)
