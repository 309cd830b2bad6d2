export default { test: { setupFiles: ["src/seed.ts"], isolate: false, maxWorkers: 1 } };
