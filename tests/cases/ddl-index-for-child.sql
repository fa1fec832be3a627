-- about: a new child needs an index that its parent got while it waited for a copy
-- @before
CREATE DATABASE ddl_index_for_child_other;
CREATE TABLE ddl_index_for_child_other.o (id INT PRIMARY KEY);
INSERT ddl_index_for_child_other.o VALUES (1),(2);
CREATE TABLE p (id INT PRIMARY KEY, o INT, u INT, FOREIGN KEY (o) REFERENCES ddl_index_for_child_other.o(id) ON DELETE CASCADE);
INSERT p VALUES (1,1,1),(2,2,2);
-- @live
DELETE FROM ddl_index_for_child_other.o WHERE id=1;
ALTER TABLE p ADD UNIQUE (u);
CREATE TABLE c (id INT PRIMARY KEY, u INT, FOREIGN KEY (u) REFERENCES p(u));
INSERT c VALUES (1,2);
