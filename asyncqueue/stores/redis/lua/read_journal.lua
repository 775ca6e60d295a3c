#!lua flags=no-writes
-- Reads pages of journals.
--
-- In:  job, topic, the first position to read, job...
-- Out: now, {page}; see lib/reading.lua

return {now, (Reading.pages(ARGV))}
