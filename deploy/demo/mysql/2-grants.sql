-- All that Freshet needs. The image creates the account, from MYSQL_USER and MYSQL_PASSWORD.

GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO replicator;
GRANT SELECT ON demo_shop_1.* TO replicator;
GRANT SELECT ON demo_shop_2.* TO replicator;
