//! An application's URL works as its framework or provider writes it.

use crate::security::{WORKS, check_urls};
use crate::*;

on_each_store!(urls_work_as_frameworks_write_them: redis Redis, mariadb MariaDb, postgres Postgres);

fn urls_work_as_frameworks_write_them(kind: Kind) {
    let server = Server::start(kind);
    let (address, port, password) = (server.address, server.address.port(), PASSWORD_IN_URL);
    let schemes = kind.pick(
        "valkey VALKEY",
        "mysql2 trilogy mysql+pymysql mysql+mysqlconnector mariadb+mariadbconnector mysqlgis mysql-connector pdo_mysql",
        "postgresql+psycopg2 postgresql+psycopg2cffi postgresql+asyncpg postgis pgsql psql pdo-pgsql timescale",
    );
    let url = server.url();
    let after_scheme = &url[url.find("://").unwrap()..];
    let mut urls: Vec<_> = schemes.split(' ').map(|scheme| format!("{scheme}{after_scheme}")).collect();
    let escaped_folder = server.folder.fill("{dir}").replace('/', "%2F");
    urls.extend(kind.pick(
        vec![
            format!("redis://{address}/0?password={password}"),
            format!("unix://:{password}@{{dir}}/socket?db=0"),
            format!("unix://{{dir}}/socket?password={password}"),
            format!("valkey+unix://{{dir}}/socket?pass={password}"),
            format!("redis+socket://default:{password}@{{dir}}/socket?virtual_host=0"),
        ],
        vec![
            format!("jdbc:mysql://{address}/app?user=app&password={password}&useSSL=false&serverTimezone=UTC"),
            format!("mysql://app:{password}@{address}/app?serverVersion=10.11.2-MariaDB&charset=utf8mb4"),
            format!("mysql+pymysql://app:{password}@{address}/app?ssl_disabled=true"),
            "mysql+pymysql://root@/app?unix_socket={dir}/socket".into(),
            "mysql://root@localhost/app?socketPath={dir}/socket".into(),
            format!("mysql://root@{escaped_folder}%2Fsocket/app"),
        ],
        vec![
            format!("jdbc:postgresql://{address}/postgres?user=app&password={password}&targetServerType=primary"),
            format!("{url}?schema=public&pgbouncer=true&connection_limit=1&connect_timeout=15"),
            format!("{url}?ssl=disable"),
            format!("postgresql+pg8000://app@/postgres?unix_sock={{dir}}/.s.PGSQL.{port}"),
            format!("postgres://app@{escaped_folder}:{port}/postgres"),
        ],
    ));
    check_urls(&server, &urls.iter().map(|url| (&**url, "", WORKS)).collect::<Vec<_>>());

    for url in urls {
        let table = format!("fleet = 'shop'\n[jobs.report]\ncommand = 'true'\nlock_store = '{url}'");
        Sandbox::with_table(&table).run(&["check"]).expect(0);
    }
}
