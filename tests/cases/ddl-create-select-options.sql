-- about: MySQL logs START TRANSACTION between the columns and the options of a CREATE ... SELECT
-- servers: mysql
-- @before
CREATE TABLE n (i INT PRIMARY KEY);
INSERT n VALUES (1);
-- @live
CREATE TABLE a (PRIMARY KEY (i)) COMMENT 'x' PARTITION BY HASH(i) PARTITIONS 2 SELECT * FROM n;

