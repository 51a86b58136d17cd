"""What several tests share: ranks, tiny models, oracles and mocks."""
