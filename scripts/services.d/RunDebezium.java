import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import java.util.function.Consumer;

/** Runs Debezium until it has given COUNT changes. It prints each as its key, a tab and its value, or discards it unencoded. */
public class RunDebezium {
  public static void main(String[] arguments) throws Exception {
    var properties = new Properties();
    properties.load(new FileReader(arguments[0]));
    var left = new CountDownLatch(Integer.parseInt(arguments[1]));
    var engine = arguments[2].equals("print")
        ? build(DebeziumEngine.create(Json.class), properties, left, event -> System.out.println(event.key() + "\t" + event.value()))
        : build(DebeziumEngine.create(Connect.class), properties, left, event -> {});
    new Thread(engine).start();
    left.await();
    engine.close();
    System.exit(0);
  }

  private static <T> DebeziumEngine<ChangeEvent<T, T>> build(
      DebeziumEngine.Builder<ChangeEvent<T, T>> builder, Properties properties, CountDownLatch left, Consumer<ChangeEvent<T, T>> take) {
    DebeziumEngine.CompletionCallback failure = (succeeded, message, cause) -> {
      if (left.getCount() > 0) {
        System.err.println(message + ": " + cause);
        Runtime.getRuntime().halt(1);
      }
    };
    DebeziumEngine.ChangeConsumer<ChangeEvent<T, T>> consumer = (events, committer) -> {
      events.forEach(take);
      if (!events.isEmpty()) {
        committer.markProcessed(events.get(events.size() - 1));
      }
      committer.markBatchFinished();
      events.forEach(event -> left.countDown());
    };
    return builder.using(properties).using(failure).notifying(consumer).build();
  }
}
