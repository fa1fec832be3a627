-- about: a child is created in the same copy that gives its parent the index it needs
-- @before
CREATE DATABASE fk_parent_index_in_copy_other;
CREATE TABLE fk_parent_index_in_copy_other.p (id INT PRIMARY KEY, u INT UNIQUE);
INSERT fk_parent_index_in_copy_other.p VALUES (1,1);
CREATE TABLE p (id INT PRIMARY KEY, u INT);
INSERT p VALUES (1,1);
CREATE TABLE fk_parent_index_in_copy_other.c (id INT PRIMARY KEY, u INT, CONSTRAINT f FOREIGN KEY (u) REFERENCES fk_parent_index_in_copy_other.p(u));
INSERT fk_parent_index_in_copy_other.c VALUES (1,1);
-- @live
RENAME TABLE p TO fk_parent_index_in_copy_other.old, fk_parent_index_in_copy_other.p TO p, fk_parent_index_in_copy_other.c TO c;
