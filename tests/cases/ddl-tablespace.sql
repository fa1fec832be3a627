-- about: a table lives in a tablespace that the target lacks
-- may-halt-naming: CREATE TABLESPACE
-- servers: mysql
-- @before
CREATE TABLE t (id INT PRIMARY KEY);
INSERT t VALUES (1);
-- @live
CREATE TABLESPACE ts;
CREATE TABLE u (id INT PRIMARY KEY) TABLESPACE ts;
INSERT u VALUES (1);
