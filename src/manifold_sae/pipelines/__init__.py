"""Multi-step jobs: evaluate, bench, explore, steer and the difficulty study."""
