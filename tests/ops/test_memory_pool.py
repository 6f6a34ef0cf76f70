from manifold_sae.ops.memory_pool import allocate_pooled


def test_pool_reuses_memory_only_after_all_views_are_released():
    first = allocate_pooled(2048, 1025).fill_(1)
    address, view = first.data_ptr(), first[:2, :2].numpy()
    del first
    second = allocate_pooled(2048, 1025).fill_(2)
    assert second.data_ptr() != address and (view == 1).all()
    del view
    assert allocate_pooled(1025, 2048).data_ptr() == address
