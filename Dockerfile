# The image of servers, schedulers and migrations. Agents run on the hosts themselves.
FROM python:3.11-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/opentwine \
    && /opt/opentwine/bin/pip install --no-cache-dir --constraint /source/requirements.txt /source

FROM python:3.11-slim-bookworm
COPY --from=build /opt/opentwine /opt/opentwine
RUN useradd --system --uid 7700 --no-create-home opentwine
ENV PATH=/opt/opentwine/bin:$PATH PYTHONUNBUFFERED=1
USER 7700
EXPOSE 7700 7701
ENTRYPOINT ["tw"]
CMD ["server"]
