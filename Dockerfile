# SGLang's own image, with the plugin installed beside it. See docs/deployment.md.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

COPY pyproject.toml README.md /tmp/nsa-plugin/
COPY nsa_plugin /tmp/nsa-plugin/nsa_plugin
RUN python3 -m pip install --no-cache-dir /tmp/nsa-plugin \
    && rm -r /tmp/nsa-plugin \
    && nsa-plugin --version

# Mount volumes here, so that compiled kernels and the verifier's dumps outlive the container.
ENV SGLANG_CACHE_DIR=/var/cache/sglang \
    TRITON_CACHE_DIR=/var/cache/sglang/triton \
    NSA_PLUGIN_DUMP_DIR=/var/lib/nsa-plugin/dumps
