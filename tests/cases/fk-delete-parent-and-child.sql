-- about: one DELETE of parent and child logs a child that the cascade has already taken
-- @before
CREATE TABLE p (id INT PRIMARY KEY);
CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p(id) ON DELETE CASCADE);
INSERT p VALUES (1),(2),(3);
INSERT c VALUES (1,1),(2,2),(3,3);
-- @live
DELETE p, c FROM p JOIN c ON c.p=p.id WHERE p.id=1;
DELETE p, c FROM p STRAIGHT_JOIN c ON c.p=p.id WHERE p.id>1;
