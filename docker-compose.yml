# Put POSTGRES_PASSWORD, and any ONNXRAY_* setting, in a file named .env beside this one.
name: onnxray

x-onnxray: &onnxray
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # Longer than ONNXRAY_SHUTDOWN_SECONDS.
  env_file:
    - path: .env
      required: false
  environment:
    # A value here wins over env_file, so each names the variable that may replace it.
    ONNXRAY_DATABASE_URL: ${ONNXRAY_DATABASE_URL:-postgresql://onnxray@postgres/onnxray}
    ONNXRAY_BROKER_URL: ${ONNXRAY_BROKER_URL:-redis://redis:6379/0}
    # Outside the URL, where any character may stand in it. A password in the URL wins.
    PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
  volumes:
    - files:/data
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  migrate:
    <<: *onnxray
    command: [migrate]
    restart: "no"
    healthcheck: { disable: true }
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *onnxray
    command: [web, --host, 0.0.0.0, --port, "8000"]
    ports:
      - ${PUBLISH_AT:-127.0.0.1:8000}:8000

  worker:
    <<: *onnxray
    command: [worker, --queues, "analyses,reports"]
    healthcheck: { disable: true }
    deploy:
      replicas: 2

  # Running a model can take minutes, so runs have a worker of their own and delay no analysis.
  run-worker:
    <<: *onnxray
    command: [worker, --queues, runs]
    healthcheck: { disable: true }

  # Likewise for fixes, so that no build's run waits for one.
  fix-worker:
    <<: *onnxray
    command: [worker, --queues, fixes]
    healthcheck: { disable: true }

  # Likewise for webhooks, whose receivers can be slow to answer.
  delivery-worker:
    <<: *onnxray
    command: [worker, --queues, deliveries]
    healthcheck: { disable: true }

  sweeper:
    <<: *onnxray
    command: [sweeper]
    healthcheck: { disable: true }

  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: onnxray
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens on its socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, onnxray]
      interval: 3s
      retries: 40

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # The jobs are in PostgreSQL; Redis only wakes the workers.
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 3s

volumes:
  database:
  files:
