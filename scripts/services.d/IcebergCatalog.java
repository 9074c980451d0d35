// Iceberg's routes and its JSON mapper are private to this package.
package org.apache.iceberg.rest;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.ByteArrayInputStream;
import java.io.File;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.URLDecoder;
import java.security.MessageDigest;
import java.time.Clock;
import java.time.Duration;
import java.time.Instant;
import java.time.ZoneOffset;
import java.time.format.DateTimeFormatter;
import java.util.Base64;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.regex.Pattern;
import org.apache.iceberg.Files;
import org.apache.iceberg.aws.s3.S3FileIO;
import org.apache.iceberg.catalog.Namespace;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.exceptions.ForbiddenException;
import org.apache.iceberg.exceptions.NotAuthorizedException;
import org.apache.iceberg.io.FileIO;
import org.apache.iceberg.io.InputFile;
import org.apache.iceberg.io.OutputFile;
import org.apache.iceberg.io.PositionOutputStream;
import org.apache.iceberg.io.SeekableInputStream;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.responses.ConfigResponse;
import org.apache.iceberg.rest.responses.ErrorResponse;
import org.apache.iceberg.rest.responses.LoadTableResponse;
import org.apache.iceberg.util.LocationUtil;
import software.amazon.awssdk.auth.credentials.AwsBasicCredentials;
import software.amazon.awssdk.auth.signer.Aws4Signer;
import software.amazon.awssdk.auth.signer.params.Aws4SignerParams;
import software.amazon.awssdk.http.SdkHttpFullRequest;
import software.amazon.awssdk.http.SdkHttpMethod;
import software.amazon.awssdk.regions.Region;

/**
 * Serves Iceberg's own REST adapter and JDBC catalog over HTTP, and adds authentication and a second warehouse.
 *
 * <p>usage: IcebergCatalog DATA_DIR OPEN_PORT OAUTH_PORT SIGV4_PORT S3_ENDPOINT S3_KEY S3_SECRET
 *
 * <p>All ports serve the same tables. The warehouse `prefixed` has tables of its own, so that a client which ignores
 * its prefix shows. The two ports with authentication vend the settings of S3 with each table that lives there.
 */
public class IcebergCatalog {
  private static final ObjectMapper JSON = RESTObjectMapper.mapper();
  private static final String PREFIX = "tenant-1";
  private static final int TOKEN_SECONDS = 5;
  private static final Pattern SIGNED_HEADERS = Pattern.compile("SignedHeaders=([^, ]+)");
  private static final DateTimeFormatter AMZ_DATE =
      DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmss'Z'").withZone(ZoneOffset.UTC);

  private enum Auth { NONE, OAUTH, SIGV4 }

  private record Reply(int status, Object body) {}

  private final Map<String, Instant> tokenExpiries = new ConcurrentHashMap<>();
  private final Map<String, String> storage;
  private final RESTCatalogAdapter plain;
  private final RESTCatalogAdapter prefixed;

  public static void main(String[] arguments) throws IOException {
    var catalog = new IcebergCatalog(arguments[0], Map.of(
        "s3.endpoint", arguments[4],
        "s3.access-key-id", arguments[5],
        "s3.secret-access-key", arguments[6],
        "s3.path-style-access", "true",
        "client.region", "us-east-1"));
    catalog.listen(arguments[1], "/", Auth.NONE);
    catalog.listen(arguments[2], "/", Auth.OAUTH);
    // The base path, the region and the signing name are those of Alibaba Cloud's Data Lake Formation.
    catalog.listen(arguments[3], "/iceberg/", Auth.SIGV4);
    System.out.println("Catalog started");
  }

  private IcebergCatalog(String data, Map<String, String> storage) {
    this.storage = storage;
    var s3 = new S3FileIO();
    s3.initialize(storage);
    // The client is built on first use, which no test should wait for.
    s3.newInputFile("s3://lake/ready").exists();
    plain = new RESTCatalogAdapter(new Warehouse(data, "default", new Storage(s3)));
    prefixed = new RESTCatalogAdapter(new Warehouse(data, "prefixed", new Storage(s3)));
  }

  private void listen(String port, String base, Auth auth) throws IOException {
    var server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(port)), 128);
    server.setExecutor(Executors.newCachedThreadPool());
    server.createContext(base, exchange -> {
      try (exchange) {
        Reply reply;
        try {
          reply = answer(exchange, exchange.getRequestURI().getRawPath().substring(base.length()), auth);
        } catch (Exception exception) {
          reply = failure(exception);
        }
        send(exchange, reply);
      }
    });
    server.start();
  }

  private Reply answer(HttpExchange exchange, String path, Auth auth) throws Exception {
    var method = HTTPRequest.HTTPMethod.valueOf(exchange.getRequestMethod());
    var query = decodeForm(exchange.getRequestURI().getRawQuery());
    var body = exchange.getRequestBody().readAllBytes();
    if (auth == Auth.OAUTH) {
      if (method == HTTPRequest.HTTPMethod.POST && path.equals("v1/oauth/tokens")) {
        return issueToken(decodeForm(new String(body, UTF_8)));
      }
      checkToken(header(exchange, "Authorization"));
    } else if (auth == Auth.SIGV4) {
      checkSignature(exchange, query, body);
    }

    var adapter = plain;
    if (path.startsWith("v1/" + PREFIX + "/")) {
      adapter = prefixed;
      path = path.replaceFirst(PREFIX + "/", "");
    }
    var match = Route.from(method, path);
    // The adapter's own token routes accept anyone.
    if (match == null || match.first() == Route.TOKENS || match.first() == Route.SEPARATE_AUTH_TOKENS_URI) {
      return error(404, "NotFoundException", "No route for " + method + " " + path);
    }
    var route = match.first();
    var request = ImmutableHTTPRequest.builder()
        .baseUri(URI.create("http://127.0.0.1")).method(method).path(path).queryParameters(query).mapper(JSON);
    if (route.requestClass() != null) {
      try {
        request.body(JSON.readValue(body, route.requestClass()));
      } catch (IOException | RuntimeException exception) {
        return error(400, "BadRequestException", "Malformed request: " + exception.getMessage());
      }
    }

    var variables = new HashMap<>(query);
    variables.putAll(match.second());
    RESTResponse response =
        adapter.handleRequest(route, variables, request.build(), route.responseClass(), headers -> {});
    if (response instanceof ConfigResponse config) {
      return configure(query.getOrDefault("warehouse", "default"), config.endpoints());
    }
    if (auth != Auth.NONE && route != Route.UPDATE_TABLE && response instanceof LoadTableResponse table
        && Storage.isS3(table.tableMetadata().location())) {
      var json = (ObjectNode) JSON.readTree(JSON.writeValueAsBytes(table));
      return new Reply(200, json.set("config", JSON.valueToTree(storage)));
    }
    return new Reply(response == null ? 204 : 200, response);
  }

  private static Reply configure(String warehouse, List<Endpoint> endpoints) {
    // The adapter also lists its token routes, one of them on another host.
    var served = endpoints.stream().filter(endpoint -> endpoint.path().startsWith("/v1/")).toList();
    var config = ConfigResponse.builder().withEndpoints(served);
    return switch (warehouse) {
      case "default" -> new Reply(200, config.build());
      case "prefixed" -> new Reply(200, config.withOverride("prefix", PREFIX).build());
      default -> error(404, "NoSuchWarehouseException", "Warehouse does not exist: " + warehouse);
    };
  }

  /** Its errors have the shape that OAuth2 gives them, not that of the catalog's. */
  private Reply issueToken(Map<String, String> form) {
    if (!"client_credentials".equals(form.get("grant_type"))) {
      return new Reply(400, Map.of("error", "unsupported_grant_type", "error_description", "Use client_credentials"));
    }
    if (!"freshet".equals(form.get("client_id")) || !"oauth-secret".equals(form.get("client_secret"))) {
      return new Reply(401, Map.of("error", "invalid_client", "error_description", "Wrong client id or secret"));
    }
    var token = UUID.randomUUID().toString();
    tokenExpiries.put(token, Instant.now().plusSeconds(TOKEN_SECONDS));
    return new Reply(200, Map.of("access_token", token, "token_type", "bearer", "expires_in", TOKEN_SECONDS,
        "issued_token_type", "urn:ietf:params:oauth:token-type:access_token"));
  }

  private void checkToken(String authorization) {
    var token = authorization.regionMatches(true, 0, "Bearer ", 0, 7) ? authorization.substring(7) : "";
    var expiry = token.equals("static-token") ? Instant.MAX : tokenExpiries.get(token);
    if (expiry == null) {
      throw new NotAuthorizedException("The bearer token is missing or unknown");
    }
    if (Instant.now().isAfter(expiry)) {
      throw new NotAuthorizedException("The bearer token has expired");
    }
  }

  /** Has the AWS SDK sign the same request. It never signs User-Agent, Connection or Expect, so a client must not. */
  @SuppressWarnings("deprecation") // The newer signer adds a content hash header, which clients may leave out.
  private static void checkSignature(HttpExchange exchange, Map<String, String> query, byte[] body) throws Exception {
    var authorization = header(exchange, "Authorization");
    var names = SIGNED_HEADERS.matcher(authorization);
    var date = header(exchange, "X-Amz-Date");
    if (!names.find() || !date.matches("\\d{8}T\\d{6}Z")) {
      throw new ForbiddenException("The request is not signed");
    }
    var time = AMZ_DATE.parse(date, Instant::from);
    if (Duration.between(time, Instant.now()).abs().toMinutes() >= 15) {
      throw new ForbiddenException("The signature's time is too far from the server's: %s", date);
    }
    // The header is absent from PyIceberg's requests with a body, and in base64 in those of Iceberg's Java client.
    var hash = MessageDigest.getInstance("SHA-256").digest(body);
    if (!List.of("", HexFormat.of().formatHex(hash), Base64.getEncoder().encodeToString(hash))
        .contains(header(exchange, "x-amz-content-sha256"))) {
      throw new ForbiddenException("The body does not match x-amz-content-sha256");
    }

    var request = SdkHttpFullRequest.builder()
        .method(SdkHttpMethod.fromValue(exchange.getRequestMethod()))
        .uri(URI.create("http://" + header(exchange, "Host") + exchange.getRequestURI().getRawPath()))
        .contentStreamProvider(() -> new ByteArrayInputStream(body));
    query.forEach(request::putRawQueryParameter);
    for (var name : names.group(1).split(";")) {
      request.putHeader(name, exchange.getRequestHeaders().getOrDefault(name, List.of("")));
    }
    var parameters = Aws4SignerParams.builder()
        .awsCredentials(AwsBasicCredentials.create("dlf-key", "dlf-secret"))
        .signingRegion(Region.of("cn-hangzhou"))
        .signingName("DlfNext")
        .signingClockOverride(Clock.fixed(time, ZoneOffset.UTC))
        .build();
    var expected = Aws4Signer.create().sign(request.build(), parameters).firstMatchingHeader("Authorization").get();
    if (!expected.replace(", ", ",").equals(authorization.replace(", ", ","))) {
      System.err.println("Expected: " + expected + "\nReceived: " + authorization);
      throw new ForbiddenException("The request's signature does not match");
    }
  }

  private static String header(HttpExchange exchange, String name) {
    return Objects.requireNonNullElse(exchange.getRequestHeaders().getFirst(name), "");
  }

  private static Map<String, String> decodeForm(String text) {
    var fields = new HashMap<String, String>();
    if (text != null && !text.isEmpty()) {
      for (var field : text.split("&")) {
        var parts = field.split("=", 2);
        fields.put(URLDecoder.decode(parts[0], UTF_8), parts.length == 2 ? URLDecoder.decode(parts[1], UTF_8) : "");
      }
    }
    return fields;
  }

  private static Reply failure(Exception exception) {
    var builder = ErrorResponse.builder();
    RESTCatalogAdapter.configureResponseFromException(exception, builder);
    var response = builder.build();
    if (response.code() >= 500) {
      exception.printStackTrace();
    }
    return error(response.code(), response.type(), response.message());
  }

  private static Reply error(int status, String type, String message) {
    return new Reply(status, ErrorResponse.builder().responseCode(status).withType(type).withMessage(message).build());
  }

  private static void send(HttpExchange exchange, Reply reply) throws IOException {
    System.out.println(reply.status() + " " + exchange.getRequestMethod() + " " + exchange.getRequestURI());
    if (reply.body() == null || exchange.getRequestMethod().equals("HEAD")) {
      exchange.sendResponseHeaders(reply.status(), -1);
      return;
    }
    var body = JSON.writeValueAsBytes(reply.body());
    exchange.getResponseHeaders().set("Content-Type", "application/json");
    exchange.sendResponseHeaders(reply.status(), body.length);
    exchange.getResponseBody().write(body);
  }

  private static class Warehouse extends JdbcCatalog {
    Warehouse(String data, String name, FileIO storage) {
      super(properties -> storage, null, true);
      initialize(name, Map.of(
          "uri", "jdbc:sqlite:" + data + "/" + name + ".db?synchronous=OFF",
          "warehouse", "file://" + data + "/" + name,
          // SQLite has one writer at a time.
          "clients", "1",
          "jdbc.schema-version", "V1",
          // Otherwise a table can be made in a namespace that does not exist.
          "jdbc.strict-mode", "true"));
    }

    /** JdbcCatalog stores a namespace's location, but does not put tables there. */
    @Override
    protected String defaultWarehouseLocation(TableIdentifier table) {
      var location = loadNamespaceMetadata(table.namespace()).get("location");
      return LocationUtil.stripTrailingSlash(location) + "/" + table.name();
    }

    // In these two, JdbcCatalog looks and then inserts, and the loser of a race would get an SQL error.
    @Override
    public synchronized void createNamespace(Namespace namespace, Map<String, String> properties) {
      super.createNamespace(namespace, properties);
    }

    @Override
    public synchronized boolean setProperties(Namespace namespace, Map<String, String> properties) {
      return super.setProperties(namespace, properties);
    }
  }

  /** S3 or the local disk, by the location's scheme. ResolvingFileIO would need Hadoop for the disk. */
  private record Storage(S3FileIO s3) implements FileIO {
    static boolean isS3(String location) {
      return location.matches("s3[an]?://.*");
    }

    @Override
    public InputFile newInputFile(String location) {
      return isS3(location) ? s3.newInputFile(location) : new LocalFile(location);
    }

    @Override
    public OutputFile newOutputFile(String location) {
      return isS3(location) ? s3.newOutputFile(location) : new LocalFile(location);
    }

    @Override
    public void deleteFile(String location) {
      if (isS3(location)) {
        s3.deleteFile(location);
      } else {
        new LocalFile(location).file().delete();
      }
    }

    @Override
    public Map<String, String> properties() {
      return Map.of();
    }
  }

  /** Unlike Iceberg's local files, it keeps the scheme in its location. */
  private record LocalFile(String location) implements InputFile, OutputFile {
    File file() {
      var file = new File(location.replaceFirst("^file:", ""));
      if (!file.isAbsolute()) {
        throw new IllegalArgumentException("Neither on S3 nor an absolute path: " + location);
      }
      return file;
    }

    @Override
    public long getLength() {
      return file().length();
    }

    @Override
    public boolean exists() {
      return file().exists();
    }

    @Override
    public SeekableInputStream newStream() {
      return Files.localInput(file()).newStream();
    }

    @Override
    public PositionOutputStream create() {
      return Files.localOutput(file()).create();
    }

    @Override
    public PositionOutputStream createOrOverwrite() {
      return Files.localOutput(file()).createOrOverwrite();
    }

    @Override
    public InputFile toInputFile() {
      return this;
    }
  }
}
