-- Run once, at PostgreSQL's first start. Neither user can enter the other's databases.
\getenv opentwine_password TW_DATABASE_PASSWORD
\getenv temporal_password TEMPORAL_DATABASE_PASSWORD

CREATE ROLE opentwine LOGIN PASSWORD :'opentwine_password';
CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';

CREATE DATABASE opentwine OWNER opentwine;
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;
REVOKE CONNECT ON DATABASE opentwine, temporal, temporal_visibility FROM PUBLIC;
