services:
  root:
    working_dir: /app
    read_only: true
    cap_drop: [ALL]
    command: [sleep, "1"]
  app:
    extends: root
    labels: {team: books, temporary: "yes"}
    environment: [FROM_BASE=1, TZ=overridden]
    volumes:
      - ./app.ini:/etc/app.ini:ro
