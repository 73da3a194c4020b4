# From the top of the checkout: docker build --file deploy/Dockerfile --tag dicomnode .

FROM node:26-slim AS ohif
RUN apt-get update && apt-get install --yes --no-install-recommends make
WORKDIR /source
COPY Makefile ./
COPY config config
RUN make ohif

# Not the slim image: highdicom requires pyjpegls, which is compiled as it installs.
FROM python:3.14 AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY dicomnode dicomnode
COPY retrieval retrieval
RUN python -m venv /opt/dicomnode \
    && /opt/dicomnode/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.14-slim
# The font is for Chinese, Japanese and Korean labels on cards.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home dicomnode \
    && install -d -o dicomnode -m 700 /var/lib/dicomnode /var/cache/dicomnode
COPY --from=build /opt/dicomnode /opt/dicomnode
COPY --from=ohif /source/build/ohif /opt/ohif
ENV PATH=/opt/dicomnode/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/dicomnode/numba \
    MPLCONFIGDIR=/var/cache/dicomnode/matplotlib
USER 10001
# Commands find ./dicomnode.toml here, so `docker exec … dicomnode status` needs no --config.
WORKDIR /etc/dicomnode
VOLUME /var/lib/dicomnode /var/cache/dicomnode
EXPOSE 11112 8080
HEALTHCHECK CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')"]
CMD ["dicomnode", "serve", "--config", "/etc/dicomnode/dicomnode.toml"]
