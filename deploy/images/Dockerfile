# The CPU image, or on a CUDA base the GPU's. The context holds a built `hearth`: see build.sh.
ARG BASE=docker.io/library/debian:13-slim
FROM ${BASE}

# With none, the build needs no network, and the image has no RDMA.
ARG PACKAGES="ca-certificates ibverbs-providers libcap2-bin libibverbs1 librdmacm1"
# The copy of setpriv hands IPC_LOCK to a worker that is not root, if its container was given it.
RUN if [ -n "$PACKAGES" ]; then \
      apt-get update -qq && \
      DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $PACKAGES && \
      rm -r /var/lib/apt/lists/* && \
      install -D /usr/bin/setpriv /usr/local/libexec/setpriv && \
      setcap cap_ipc_lock=p /usr/local/libexec/setpriv; \
    fi

COPY hearth /usr/local/bin/hearth
COPY LICENSE /usr/share/doc/hearth/LICENSE
# Fails if the base lacks a library, or is older than the machine that built the binary. The GPU's
# driver comes from the node.
RUN ! ldd /usr/local/bin/hearth 2>&1 | grep 'not found' | grep -v libcuda.so
RUN install -d -o 10001 -g 10001 /var/lib/hearth /models

ENV HEARTH_DATA_DIR=/var/lib/hearth HF_HOME=/models/huggingface HOME=/tmp
USER 10001:10001
EXPOSE 8080 50051
LABEL org.opencontainers.image.title=Hearth org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["hearth"]
CMD ["--help"]
