# vLLM with Hearth's connector. The context holds the wheel of hearthkv: see build.sh.
ARG BASE=docker.io/vllm/vllm-openai:v0.32.0
FROM ${BASE}

COPY hearthkv-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir --no-deps /tmp/hearthkv-*.whl && rm /tmp/hearthkv-*.whl
USER 10001:10001
ENV HOME=/tmp USER=hearth
