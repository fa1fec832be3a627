-- about: a database is made again with another default while one of its tables waits for a copy
-- @before
CREATE TABLE t (id INT PRIMARY KEY);
-- @live
ALTER DATABASE CHARACTER SET latin1 COLLATE latin1_german2_ci;
CREATE TABLE a (s VARCHAR(5));
INSERT a VALUES ('x');
DROP DATABASE ddl_database_default_again;
SET character_set_server=koi8r;
CREATE DATABASE ddl_database_default_again;
USE ddl_database_default_again;
CREATE TABLE a (s VARCHAR(5));
INSERT a VALUES ('y');
ALTER TABLE a ADD id INT AUTO_INCREMENT PRIMARY KEY;
DROP DATABASE ddl_database_default_again;
CREATE DATABASE /* exists */ ddl_database_default_again CHARACTER SET = 'cp1250';
USE ddl_database_default_again;
CREATE TABLE b (s VARCHAR(5));
INSERT b VALUES ('y');
