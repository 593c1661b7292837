// A browser opens six connections to a server, for all its tabs together. Streams get only some of
// them, so that Stop and the other requests always get through.

const MAX_STREAMS = 4;

// Resolves to the function that gives the slot back, or to null if another tab has it.
function take(slot) {
  return new Promise((resolve) => {
    const hold = (lock) => (lock ? new Promise(resolve) : resolve(null));
    navigator.locks.request(`stream-${slot}`, { ifAvailable: true }, hold);
  });
}

// Resolves to an EventSource, or to null if the other tabs hold all the streams.
export async function openStream(url) {
  for (let slot = 0; slot < MAX_STREAMS; slot++) {
    const release = await take(slot);
    if (!release) continue;
    const source = new EventSource(url);
    source.close = () => {
      EventSource.prototype.close.call(source);
      release();
    };
    return source;
  }
  return null;
}
