"""The chart, the image and the release archive, on real tools. `run.sh` starts these tests."""
