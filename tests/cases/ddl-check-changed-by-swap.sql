-- about: a table swapped in from outside has a looser check of the same name
-- @before
CREATE DATABASE ddl_check_changed_by_swap_other;
CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, KEY i(a), KEY j(b), CONSTRAINT ck CHECK (a<10));
INSERT t VALUES (1,1,1);
CREATE TABLE ddl_check_changed_by_swap_other.t (id INT PRIMARY KEY, a INT, b INT, KEY j(b) COMMENT 'new', KEY i(a), CONSTRAINT ck CHECK (a<100));
INSERT ddl_check_changed_by_swap_other.t VALUES (1,50,1);
-- @live
CREATE DATABASE ddl_check_changed_by_swap_other2;
RENAME TABLE t TO ddl_check_changed_by_swap_other2.t, ddl_check_changed_by_swap_other.t TO t;
INSERT t VALUES (2,60,2);
