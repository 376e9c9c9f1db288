# A worker. The argument of `docker run` is its app: a path in this folder, or in one that you mount.
FROM python:3.12-slim

ENV PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 10001 trouper
WORKDIR /app

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY trouper /src/trouper
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
COPY --chown=10001 . .

USER 10001
ENTRYPOINT ["trouper", "worker", "--health", "127.0.0.1:8080"]
CMD ["examples/support.py"]
